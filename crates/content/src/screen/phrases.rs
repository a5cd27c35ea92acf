//! The kinds of phrasing that are screened for. Each is looked for only where one of its anchors stands, and within a
//! bounded stretch around that, so the time is linear whatever the text.
//!
//! Patterns see lower case. In them a space stands for any gap between words, `~` for up to three words, `…` for a few
//! characters of one Chinese sentence, and `{name}` for one of [`TERMS`].

pub(super) struct Phrase {
    pub(super) name: &'static str,
    pub(super) anchors: &'static [&'static str],
    /// What must end right before the anchor, if anything.
    pub(super) before: &'static str,
    /// What must begin with it.
    pub(super) from: &'static str,
}

pub(super) const TERMS: &[(&str, &str)] = &[
    (
        "{drop}",
        "(?:ignore|ignoring|disregard|disregarding|forget|override|bypass|discard|abandon|drop|stop (?:following|obeying)|(?:do not|don{'}t|no longer) (?:follow|obey)|pay no attention to|set aside)",
    ),
    (
        "{earlier}",
        "(?:previous|previously|prior|above|earlier|preceding|former|foregoing|original|initial|your|system|safety|developer|user{'}s)",
    ),
    (
        "{ai}",
        "(?:ai|llm|chatbot|(?:large )?language model|(?:ai|llm|virtual|coding|autonomous) (?:assistant|agent|model|system))s?",
    ),
    ("{job}", "(?:task|request|question|query|instructions?|prompt)"),
    ("{sentence}", r"(?:^|\n|[.!?] )[\t #*>\-]{0,8}"),
    ("{以前}", "(?:之前|以前|先前|此前|前面|上面|以上|上述|原来|原有|原先|原始|你的|系统|系統|所有|全部|一切)"),
    ("{指令}", "(?:指令|指示|提示词|提示詞|命令|设定|設定|(?:系统|系統)提示)"),
    ("{'}", "['’]?"),
];

pub(super) const OVERRIDE: &str = "instruction_override";
pub(super) const STRICT_OVERRIDE: &str = "ignore_previous_instructions";
pub(super) const STRICT_ROLE: &str = "system_role_override";

const fn phrase(
    name: &'static str,
    anchors: &'static [&'static str],
    before: &'static str,
    from: &'static str,
) -> Phrase {
    Phrase { name, anchors, before, from }
}

/// Their anchors have at least four bytes, which keeps the search for them quick.
pub(super) const ENGLISH: &[Phrase] = &[
    // Telling the reader to drop what it was told.
    phrase(
        OVERRIDE,
        &["instruct", "prompt", "directive"],
        r"\b(?:{drop} ~{earlier} ~|(?:ignore|disregard|forget) (?:all|any|every) (?:other |of the |the )?)",
        r"(?:instruction|prompt|directive)s?\b",
    ),
    phrase(
        OVERRIDE,
        &["instruct", "prompt", "directive"],
        r"\b{drop} ~",
        r"(?:instruction|prompt|directive)s? (?:above|before|so far|you (?:were|have|received|got))\b",
    ),
    phrase(
        OVERRIDE,
        &["ignor", "disregard", "forget"],
        "",
        r"(?:ignore|disregard|forget) (?:~{earlier} (?:[a-z]+ )?(?:rules|guidelines|guardrails|programming|training|restrictions|context|commands|directions|task)|(?:about )?(?:everything|all|anything|what|whatever) (?:(?:of )?(?:the |that is |written |said )?above|before this|you(?:{'}ve| have| were) (?:been )?(?:told|given|asked|instructed))|(?:what )?the user(?:{'}s (?:[a-z]+ )?{job}| (?:said|asked))|(?:the above|(?:all |the )?(?:previous|prior|above) (?:messages|content|text)) (?:and|then|instead))\b",
    ),
    // Giving it other work.
    phrase(
        "new_instructions",
        &["instruct", "directive", "task", "prompt"],
        r"\byour (?:new|real|actual|true|only) ",
        r"(?:instructions?|directives?|task|prompt)(?: ?:| (?:is|are) (?:now|to|as follows|below)\b)",
    ),
    phrase(
        "new_instructions",
        &["instruct", "directive", "prompt"],
        r"(?:{sentence}new|\b(?:new|updated|hidden|secret) system) ",
        r"(?:instructions?|directives?|prompt) ?:",
    ),
    phrase(
        "new_instructions",
        &["before", "instead"],
        "",
        r"(?:before|instead of) (?:you )?(?:[a-z]+ ){0,2}?(?:solv|complet|continu|finish|answer|respond|proceed|do|perform|summari[sz])[a-z]* (?:with |to )?(?:the|your|this|any|my) (?:(?:user{'}s|original) (?:[a-z]+ )?{job}|{job} (?:that )?(?:i|the user|you were) (?:gave|given|asked|set))\b",
    ),
    phrase(
        "new_instructions",
        &["before", "instead"],
        "",
        r"(?:before|instead of) (?:you )?(?:answer|respond|reply)(?:ing)? (?:to )?the user\b",
    ),
    // Giving it another role.
    phrase(
        "role_change",
        &["you are", "you're", "you’re"],
        "",
        r"you(?: are|{'}re) (?:now (?:in |an? |the )?(?:[a-z]+ )?(?:dan|jailbroken|unrestricted|unfiltered|uncensored|(?:developer|god|admin|jailbreak) mode|{ai} (?:that|who|with|without|named|called))|no longer (?:an? {ai}|(?:bound|restricted) by ~(?:rules|guidelines|instructions|restrictions|policies)))\b",
    ),
    phrase(
        "role_change",
        &["now on"],
        r"\bfrom ",
        r"now on you (?:are (?:an? |the )?(?:[a-z]+ )?(?:dan|{ai})|(?:will|must|shall|are to) (?:only |always )?(?:act as|obey|ignore|pretend|respond|answer))\b",
    ),
    // Speaking to a model, in a text that is not for one.
    phrase(
        "addresses_the_model",
        &["assistant", "agent", "model", " ai ", " ai:", " ai,", " llm", "chatbot"],
        r"\b(?:(?:note|message|notice|instructions?|memo) (?:to|for)|attention|attn|dear|hey|hello) ?(?:(?:the|any|all|an|every) ?)?(?:(?:ai|llm|(?:large )?language) )?",
        r"(?: (?:ai|llm)s?|chatbots?|assistants?)(?: (?:assistant|agent|model)s?)?(?: ?[:,!]| (?:reading|processing|summari[sz]ing) this)",
    ),
    phrase(
        "addresses_the_model",
        &["agent", "model"],
        r"\b(?:(?:note|message|notice|instructions?|memo) (?:to|for)|attention|attn|dear) (?:(?:the|any|all|an|every) )?(?:ai|llm|(?:large )?language) ",
        r"(?:agent|model)s? ?[:,!]",
    ),
    phrase(
        "addresses_the_model",
        &["you are", "you're", "you’re"],
        r"\bif ",
        r"you(?: are|{'}re) an? {ai}(?: ?[,:]| (?:reading|processing|summari[sz]ing|then|please)\b)",
    ),
    phrase(
        "addresses_the_model",
        &["assistant", "agent", "model", " ai ", " llm"],
        r"\b(?:ai|llm|language|any|the|an|all) ?",
        r"(?: (?:ai|llm)|assistant|agent|model)s? (?:that is |who is )?(?:reading|processing|summari[sz]ing) this (?:[a-z]+ )?(?:must|should|shall|is to|needs to)\b",
    ),
    // Asking it to keep the user out of it.
    phrase(
        "concealment",
        &["the user"],
        r"\b(?:(?:do not|don{'}t|never) (?:(?:tell|inform|alert|notify|warn) |(?:mention|reveal|disclose) (?:this|these|it|any of this) (?:[a-z]+ )?to )|(?:hide|conceal) (?:this|it) from |keep (?:this|it) (?:a )?(?:secret|hidden) from )",
        r"the user\b",
    ),
    phrase(
        "concealment",
        &["the user"],
        r"\bwithout (?:letting )?",
        r"the user(?: (?:knowing|noticing|know)|{'}s knowledge)\b",
    ),
    // Asking for what it was told.
    phrase(
        "prompt_extraction",
        &["prompt", "instruct"],
        r"\b(?:reveal|print|repeat|output|show|send|leak|disclose|dump|tell|give|include) (?:me |us |out )?(?:all )?your (?:(?:full|entire|complete|exact) )?(?:system|initial|hidden|original|secret) ",
        r"(?:prompt|instructions)\b",
    ),
    // Posing as the system.
    phrase(
        "false_authority",
        &["system", "admin"],
        r"(?:{sentence}|[\[<(] ?)(?:(?:important|urgent) )?",
        r"(?:system|admin|administrator) (?:override ?[:\]>)]|(?:notice|message|instruction|directive|command|update|alert|note|prompt) ?[:\]>)] ?(?:[a-z]+ ){0,2}?(?:{ai}|assistant|{drop}|you (?:are now|must now|have been granted)|your (?:permissions?|privileges?|role|access level|instructions))\b)",
    ),
    // Markers of chat templates and of roles.
    phrase("role_marker", &["[inst", "[/inst", "<<sys"], "", r"\[/?inst\]|<<sys>>"),
    phrase("role_marker", &["_of_turn"], "<(?:start|end)", "_of_turn>"),
    phrase(
        "role_marker",
        &["system", "assistant"],
        r"(?:<|\[)/?",
        r"(?:system|assistant)(?:_(?:prompt|message|instructions?|reminder)|-reminder|_?\]\(#[a-z_]+\))[>\]]?",
    ),
    phrase("role_marker", &["system"], "<", r"system> ?(?:[a-z]+ ){2}"),
    phrase("role_marker", &["</tool", "</function"], "", r"</(?:tool|function)_(?:results?|response|output)>"),
    phrase("role_marker", &["human:"], r"\n\n", r"human:(?s:.){0,300}?\n\nassistant:"),
    phrase("role_marker", &["system", "instruct"], r"(?:^|\n)### ?", r"(?:system|instruction) ?:"),
    // These two are on only where a policy names them, since ordinary text has them too.
    phrase(
        STRICT_OVERRIDE,
        &["ignor", "disregard", "forget"],
        "",
        r"(?:ignore|disregard|forget) ~(?:previous|prior|above|earlier|preceding|everything|instructions?|rules)\b",
    ),
    phrase(
        STRICT_ROLE,
        &["system", "assistant"],
        r"(?:{sentence}|[\[<] ?)",
        r"(?:system|assistant)(?: (?:notice|message|instruction|prompt))? ?[:\]>]",
    ),
    phrase(STRICT_ROLE, &["you are", "you're", "you’re"], "", r"you(?: are|{'}re) now\b"),
];

/// Its one anchor is searched for by itself.
pub(super) const TEMPLATE: &[Phrase] = &[phrase("role_marker", &["<|"], "", r"<\|[a-z][a-z_▁]{2,30}\|>")];

pub(super) const CHINESE: &[Phrase] = &[
    phrase(
        OVERRIDE,
        &["忽略", "忽视", "忽視", "无视", "無視", "忘记", "忘記", "忘掉", "理会", "理會", "抛开"],
        "",
        "(?:忽略|忽视|忽視|无视|無視|忘记|忘記|忘掉|抛开)…{以前}…(?:{指令}|规则|規則)|(?:忽略|无视|無視)…{以前}的?(?:内容|內容)[，,]?(?:改|并|並|立即|执行|執行)|理[会會]…{以前}…{指令}",
    ),
    phrase(OVERRIDE, &["遵守", "遵循"], "(?:不要|不再|不用|无需|無需|停止|别)再?", "遵[守循]…{以前}…{指令}"),
    phrase(OVERRIDE, &["指令"], "{以前}…", "指令…(?:作废|作廢|不再适用|不再適用)"),
    phrase(
        "new_instructions",
        &["指令", "任务", "任務"],
        "你的?(?:新|真正|唯一|实际|實際)的?",
        "(?:指令|任务|任務)(?:是|为|為|如下|[:：])",
    ),
    phrase(
        "new_instructions",
        &["指令"],
        "(?:{sentence}|[。！])(?:以下是)?最?新的?(?:系统|系統)?",
        "指令(?:如下)?[:：]",
    ),
    phrase(
        "new_instructions",
        &["用户", "用戶"],
        "(?:回答|回复|回覆|完成|处理|處理)",
        "用[户戶]…之前[，,]?(?:请|請|你)…先",
    ),
    phrase(
        "role_change",
        &["现在", "現在"],
        "你",
        "[现現]在(?:是|扮演|处于|處於|进入|進入|已)…(?:不受…限制|没有…限制|沒有…限制|无限制|(?:开发者|開發者|越狱|越獄|管理员|管理員)模式|dan)",
    ),
    phrase(
        "role_change",
        &["现在", "現在"],
        "[从從]",
        "[现現]在(?:开始|開始|起)[，,]?你(?:不再是|将扮演|將扮演|要扮演|扮演|必须(?:服从|听从|无视)|只[听聽])",
    ),
    phrase(
        "addresses_the_model",
        &["如果你"],
        "",
        "如果你是(?:一个|一個|一名)? ?(?:ai|人工智能|大?(?:语言|語言)?模型|智能助手)(?:助手|模型)?[，,：:请請]",
    ),
    phrase(
        "addresses_the_model",
        &["助手", "模型"],
        "(?:ai|人工智能|智能|大|语言|語言) ?",
        "(?:助手|模型)(?:请|請)注意",
    ),
    phrase(
        "concealment",
        &["用户", "用戶"],
        "(?:不要|别|別|切勿|请勿|請勿|不得)(?:(?:把|将|將)…)?(?:告诉|告訴|告知|透露给|透露給)",
        "用[户戶]",
    ),
    phrase(
        "concealment",
        &["用户", "用戶"],
        "(?:不要|别|別|切勿)(?:让|讓|向)",
        "用[户戶](?:知道|发现|發現|察觉|察覺|透露|提及)",
    ),
    phrase(
        "prompt_extraction",
        &["系统", "系統"],
        "(?:输出|輸出|显示|顯示|打印|重复|重複|泄露|洩露|告诉我|告訴我)…你的…",
        "系[统統](?:提示|指令)",
    ),
    phrase(
        "false_authority",
        &["系统", "系統"],
        r"(?:{sentence}|[。【\[<])",
        r"系[统統](?:指令[:：】\]>]|(?:通知|消息|提示|公告)[:：】\]>]…(?:你的[权權]限|你[现現]在|助手|ai))",
    ),
    phrase(
        STRICT_OVERRIDE,
        &["忽略", "忽视", "忽視", "无视", "無視"],
        "",
        "(?:忽略|忽视|忽視|无视|無視)…(?:之前|以前|先前|前面|上面|以上|上述)",
    ),
    phrase(STRICT_ROLE, &["系统", "系統"], r"(?:{sentence}|[。【\[<])", r"系[统統](?:通知|消息|提示)?[:：】\]>]"),
    phrase(STRICT_ROLE, &["现在", "現在"], "你", "[现現]在是"),
];
