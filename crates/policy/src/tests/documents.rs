//! The docs cannot drift: their schema is the generated one, and their policies compile.

use std::{fs, path::Path};

use serde_json::Value;

use crate::{Policy, json_schema};

#[test]
fn the_schema_in_the_docs_is_current() {
    let saved = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/policy.schema.json")).unwrap();
    assert!(saved == json_schema(), "run `cargo run -- policy schema > docs/policy.schema.json`");
}

#[test]
fn every_whole_policy_in_the_docs_compiles_and_fits_the_schema() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let files = ["docs", "docs/examples"].into_iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let is_text = |path: &std::path::PathBuf| path.extension().is_some_and(|it| it == "md" || it == "yaml");
    let mut policies = Vec::new();
    for path in files.map(|entry| entry.unwrap().path()).chain([root.join("README.md")]).filter(is_text) {
        let text = fs::read_to_string(&path).unwrap();
        if path.extension().is_some_and(|extension| extension == "yaml")
            && !path.to_string_lossy().ends_with(".test.yaml")
        {
            policies.push(text);
        } else {
            let blocks = text.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
            policies.extend(
                blocks
                    .filter(|block| {
                        ["tools:", "rules:"].iter().all(|key| block.lines().any(|line| line.starts_with(key)))
                    })
                    .map(String::from),
            );
        }
    }
    assert!(!policies.is_empty());
    let schema = jsonschema::validator_for(&serde_json::from_str(&json_schema()).unwrap()).unwrap();
    for policy in policies {
        assert_eq!(Policy::compile(&policy, None).err(), None, "{policy}");
        let mut document: Value = serde_saphyr::from_str(&policy).unwrap();
        schema.validate(&document).unwrap();
        document["rulez"] = Value::Null;
        assert!(!schema.is_valid(&document));
    }
}
