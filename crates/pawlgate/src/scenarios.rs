//! `policy test`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use engine::{
    Call, Code, Door, Reach,
    replay::{Answer, Ruling, Script, Verdict},
};
use policy::scenario::{self, Act, Attempt, Failure, Scenario};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use serde_json::json;

use crate::{
    output::{Output, visible},
    policy_file,
};

/// Monday 4 January 2027, noon UTC. A scenario gives the same result on any day.
const USUAL_START_US: i64 = 1_799_064_000_000_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(value_name = "POLICY")]
    file: PathBuf,
    /// Files of scenarios, or folders of them [default: NAME.test.yaml and NAME.tests/ beside NAME.yaml]
    scenarios: Vec<PathBuf>,
    /// Also write a JUnit report
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    limit: policy_file::Limit,
}

struct Tested {
    name: String,
    time: Duration,
    /// With its file and line.
    failure: Option<String>,
}

pub(crate) fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let policy = Arc::new(policy_file::load(&args.file, args.limit)?);
    let mut script = Script::new(Arc::clone(&policy))?;
    let mut suites = Vec::new();
    for path in find(&args.file, args.scenarios)? {
        let (file, source) = (path.display().to_string(), policy_file::read(&path, args.limit)?);
        let scenarios = scenario::read(&source, &policy, &Code::ALL.map(Code::name))
            .map_err(|faults| anyhow!(faults.render(&file, &source)))?;
        let test = |scenario: Scenario| {
            let began = Instant::now();
            let failure = play(&mut script, &scenario).err().map(|(line, what)| format!("{file}:{line}: {what}"));
            Tested { name: scenario.name, time: began.elapsed(), failure }
        };
        suites.push((Vec::from_iter(scenarios.into_iter().map(test)), file));
    }
    if let Some(path) = args.junit {
        fs::write(&path, junit(&suites)?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let all = || suites.iter().flat_map(|(tested, file)| tested.iter().map(move |tested| (tested, file)));
    let (count, failed) = (all().count(), all().filter(|(it, _)| it.failure.is_some()).count());
    let line = |(it, _): (&Tested, _)| match &it.failure {
        Some(failure) => format!("FAILED  {}\n        {}\n", visible(&it.name, &[]), visible(failure, &[])),
        None => format!("ok      {}\n", visible(&it.name, &[])),
    };
    let rows: Vec<_> = all()
        .map(|(it, file)| json!({"file": file, "name": it.name, "passed": it.failure.is_none(), "failure": it.failure}))
        .collect();
    let text = format!("{}{} of {count} scenario(s) passed.", String::from_iter(all().map(line)), count - failed);
    output.print(&json!({"passed": count - failed, "failed": failed, "scenarios": rows}), text)?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn find(policy: &Path, mut given: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    if given.is_empty() {
        given = ["test.yaml", "test.yml", "tests"]
            .map(|ending| policy.with_extension(ending))
            .into_iter()
            .filter(|path| path.exists())
            .collect();
    }
    let mut files = Vec::new();
    for path in given {
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        let mut within = fs::read_dir(&path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        within.retain(|file| {
            file.extension().is_some_and(|ending| ending == "yaml" || ending == "yml" || ending == "json")
        });
        within.sort();
        files.extend(within);
    }
    ensure!(
        !files.is_empty(),
        "there are no scenarios; write them in {}",
        policy.with_extension("test.yaml").display()
    );
    Ok(files)
}

/// Stops at the first step that goes otherwise than expected, and returns its line and how.
fn play(script: &mut Script, scenario: &Scenario) -> Result<(), (usize, String)> {
    script.restart(scenario.at_us.unwrap_or(USUAL_START_US));
    for step in &scenario.steps {
        let (caller, conversation) = (step.caller.caller(), step.caller.conversation.as_deref().unwrap_or("test"));
        let talk = Call { conversation: Some(conversation), ..Call::new(&caller, "127.0.0.1", Door::Grpc, "", "") };
        let attempt = match &step.act {
            Act::Call(attempt) => attempt,
            Act::Say(words) => {
                script.say(&talk, words);
                continue;
            }
            Act::Wait(time) => {
                script.wait(*time);
                continue;
            }
        };
        for n in 1..=attempt.times {
            let numbered = |text: &str| text.replace("{n}", &n.to_string());
            let (arguments, key, conversation) =
                (numbered(&attempt.arguments), attempt.key.as_deref().map(numbered), numbered(conversation));
            let call = Call {
                tool: &attempt.tool,
                arguments: &arguments,
                idempotency_key: key.as_deref(),
                conversation: Some(&conversation),
                ..talk
            };
            let answer = match &attempt.answer {
                Ok((text, is_error)) => Answer::Text { text, is_error: *is_error },
                Err(Failure::Timeout) => Answer::None(Reach::Unknown),
                Err(Failure::Unreachable) => Answer::None(Reach::NotSent),
            };
            let which = if attempt.times > 1 { format!("call {n} of {} to ", attempt.times) } else { String::new() };
            compare(attempt, &script.call(&call, answer, attempt.is_approved))
                .map_err(|how| (step.line, format!("{which}`{}`: {how}", attempt.tool)))?;
        }
    }
    Ok(())
}

fn compare(attempt: &Attempt, ruling: &Ruling) -> Result<(), String> {
    let verdict = if ruling.is_repeat { "repeat" } else { ruling.verdict.name() };
    if [verdict, &ruling.code].contains(&attempt.expect.as_str())
        && attempt.rule.as_ref().is_none_or(|rule| *rule == ruling.rule)
    {
        return Ok(());
    }
    let by = attempt.rule.as_ref().map(|rule| format!(" by `{rule}`")).unwrap_or_default();
    let got = if ruling.verdict == Verdict::Refuse { &ruling.code } else { verdict };
    Err(format!("expected {}{by}, but got {got} by `{}`. {}", attempt.expect, ruling.rule, ruling.message)
        .trim_end()
        .into())
}

fn junit(suites: &[(Vec<Tested>, String)]) -> Result<String> {
    let mut report = Report::new("pawlgate policy test");
    for (tested, file) in suites {
        let mut suite = TestSuite::new(file.as_str());
        for Tested { name, time, failure } in tested {
            let mut status = if failure.is_some() {
                TestCaseStatus::non_success(NonSuccessKind::Failure)
            } else {
                TestCaseStatus::success()
            };
            failure.iter().for_each(|failure| _ = status.set_message(failure.as_str()));
            let mut case = TestCase::new(name.as_str(), status);
            case.set_classname(file.as_str()).set_time(*time);
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}
