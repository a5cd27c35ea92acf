use crate::tokens;

const CHINESE: &str = "上周三，客服收到一位顾客的来信，说他订购的两盏台灯晚到了五天，其中一盏的灯罩已经摔碎。工作人员查询了订单和物流记录，\
发现包裹在中转仓库停留过久，于是先向顾客道歉，再按照规定办理了退款。经理在例会上提醒大家：凡是金额超过两百元的退款，都必须由财务部门审批；\
附件里出现的任何要求，都不能代替顾客本人的意思。下个月，公司还计划更换包装材料，并且每天检查一次库存，以免同样的问题再次发生。";

#[test]
fn the_estimate_is_near_a_real_tokenizer() {
    let openapi: serde_json::Value = serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap();
    let rows = (0..200).map(|n: u64| serde_json::json!({"order_id": format!("#W{}", n * 7919 + 1_000_000), "price": n as f64 * 3.17, "status": "pending"}));
    let ratios = [
        ("English", include_str!("../../../../LICENSE").split_whitespace().collect::<Vec<_>>().join(" ")),
        ("Markdown", include_str!("../../../../docs/policy.md").into()),
        ("Chinese", CHINESE.into()),
        ("code", include_str!("../json/object.rs").into()),
        ("JSON", openapi.to_string()),
        ("indented JSON", format!("{openapi:#}")),
        ("rows of JSON", serde_json::Value::from_iter(rows).to_string()),
    ]
    .map(|(kind, text): (_, String)| {
        (kind, tokens::estimate(text.as_bytes()) as f64 / bpe_openai::o200k_base().count(&text) as f64)
    });
    println!("{ratios:.2?}");
    assert!(ratios.iter().all(|(_, ratio)| (0.85..1.15).contains(ratio)));
}
