use crate::{
    Diagnostics, Kind, Model, OnOversize, Provider, Weights,
    diagnostic::unknown,
    document::{self, Document},
    glob,
    located::{At, Maybe},
    model::WEIGHT_SCALE,
    toolbox::Tools,
};

pub(super) fn provider(document: &Document, upstream: &Maybe<String>) -> Option<Provider> {
    let upstream = document.upstreams.get(upstream.get()?)?;
    upstream.openai.get().map(|_| Provider::OpenAi).or(upstream.anthropic.get().map(|_| Provider::Anthropic))
}

pub(super) fn compile(document: &Document, entry: &document::Tool, faults: &mut Diagnostics) -> Option<Box<Model>> {
    let provider = provider(document, &entry.upstream);
    match entry.upstream.get().filter(|upstream| document.upstreams.contains_key(*upstream)) {
        Some(upstream) if provider.is_some() != entry.model.is_some() => faults.add(
            upstream.place,
            "a model's upstream has `openai` or `anthropic`, and such an upstream serves only `models`",
        ),
        _ => {}
    }
    let written = entry.model.as_ref()?;
    for place in [written.system.place(), written.history.place(), written.cap_field.place()]
        .into_iter()
        .flatten()
        .filter(|_| entry.upstream.get().is_none())
    {
        faults.add(place, "this is for a model that has an `upstream`");
    }
    if let Some(place) = written.cap_field.place().filter(|_| provider == Some(Provider::Anthropic)) {
        faults.add(place, "this is for an upstream that has `openai`");
    }

    let mut weight = |weight: &Maybe<f64>, usual: u64, most: f64| {
        let scaled =
            |it: &At<f64>| (0.0..=most).contains(&it.value).then(|| (it.value * WEIGHT_SCALE as f64).round() as u64);
        weight
            .get()
            .and_then(|it| {
                faults.ok(it.place, scaled(it).ok_or_else(|| format!("this weight must lie between 0 and {most}")))
            })
            .unwrap_or(usual)
    };
    let input = weight(&written.weights.input, WEIGHT_SCALE as u64, 1e6);
    // Input is reserved at its own weight, before anybody knows how much of it is cached.
    let cached_input = weight(&written.weights.cached_input, input / 10, input as f64 / WEIGHT_SCALE as f64);
    let weights = Weights { input, cached_input, output: weight(&written.weights.output, WEIGHT_SCALE as u64, 1e6) };

    let mut count = |count: Option<&At<u32>>| {
        count.into_iter().filter(|it| it.value == 0).for_each(|zero| faults.add(zero.place, "this is at least 1"));
        count.map(|it| u64::from(it.value))
    };
    let history = written.history.get();
    Some(Box::new(Model {
        provider,
        downgrade_to: None,
        is_last_resort: false,
        weights,
        max_output_tokens: count(written.max_output_tokens.get()),
        cap_field: written.cap_field.value().unwrap_or_default(),
        system: written.system.value(),
        max_history_messages: count(history.and_then(|it| it.max_messages.get())).unwrap_or(u64::MAX),
        max_history_tokens: count(history.and_then(|it| it.max_tokens.get())).unwrap_or(u64::MAX),
        budgets: Vec::new(),
    }))
}

/// Follows each `downgrade_to` to the end of its chain, and returns the entry's name of the `assistant_model`.
pub(super) fn link(document: &Document, tools: &mut Tools, faults: &mut Diagnostics) -> Option<String> {
    let next = |index: usize| document.tools.get_index(index)?.1.model.as_ref()?.downgrade_to.get();
    let provider = |tools: &Tools, index: usize| tools.list.get(index)?.model.as_ref()?.provider;
    for (index, first) in (0..tools.list.len()).filter_map(|index| Some((index, next(index)?))) {
        let (mut last, mut steps) = (faults.ok(first.place, tools.model(first)), 0);
        while let Some(name) = last.as_ref().and_then(|(index, _)| next(*index)).filter(|_| steps < tools.list.len()) {
            (last, steps) = (tools.model(name).ok(), steps + 1);
        }
        let Some((target, name)) = last else { continue };
        if next(target).is_some() {
            faults.add(first.place, "`downgrade_to` leads round in a circle");
        } else if provider(tools, target) != provider(tools, index) {
            faults.add(
                first.place,
                "a request is not translated, so `downgrade_to` needs a model with the same kind of upstream",
            );
        }
        tools
            .list
            .get_mut(index)
            .into_iter()
            .flat_map(|tool| &mut tool.model)
            .for_each(|model| model.downgrade_to = Some(name.clone()));
        tools
            .list
            .get_mut(target)
            .into_iter()
            .flat_map(|tool| &mut tool.model)
            .for_each(|model| model.is_last_resort = true);
    }

    let Some(written) = document.assistant_model.get() else {
        let summaries = document.tools.values().map(|tool| &tool.content).chain([&document.content]);
        let summaries = summaries
            .filter_map(|content| content.on_oversize.get().filter(|it| it.value == OnOversize::Summarise))
            .map(|it| it.place);
        let checks =
            document.tools.values().filter_map(|tool| tool.check_intent.get().filter(|it| it.value)).map(|it| it.place);
        summaries.chain(checks).for_each(|place| faults.add(place, "this needs an `assistant_model`"));
        return None;
    };
    let (index, name) = faults.ok(written.place, tools.model(written))?;
    faults.ok(
        written.place,
        provider(tools, index).map(|_| name).ok_or_else(|| "the `assistant_model` needs an `upstream`".into()),
    )
}

impl Tools {
    /// The entry of one model, and the name under which it is called.
    fn model(&self, name: &str) -> Result<(usize, String), String> {
        let full = [Kind::Model.prefix(), name].concat();
        self.index(&full)
            .filter(|_| !glob::is_glob(name))
            .map(|index| (index, full))
            .ok_or_else(|| self.no_such_of(Kind::Model, name))
    }

    pub(super) fn no_such_of(&self, kind: Kind, name: &str) -> String {
        unknown(
            kind.prefix().trim_end_matches(':'),
            name,
            self.list.iter().filter_map(|tool| tool.name.strip_prefix(kind.prefix())),
        )
    }
}
