use std::ops::Range;

use Ending::{Error, Fault, Ok};

use super::*;

const COOL_DOWN: u64 = 300_000;

fn settings() -> Settings {
    Settings::default().for_timeout(Duration::from_secs(9))
}

/// Each of `users` makes `each` calls that end so.
fn tally(groups: &[(Range<u64>, u64, Ending)]) -> Tally {
    let mut tally = Tally::default();
    for (users, each, ending) in groups {
        users.clone().for_each(|user| (0..*each).for_each(|_| tally.add(user, *ending)));
    }
    tally
}

fn calls(groups: &[(Range<u64>, u64, Ending)]) -> Report {
    Report { calls: tally(groups), ..Report::new(0, settings()) }
}

fn probes(groups: &[(Range<u64>, u64, Ending)]) -> Report {
    Report { probes: tally(groups), ..Report::new(0, settings()) }
}

fn breaker(state: State) -> Breaker {
    Breaker::new(Standing { state, ..Standing::default() })
}

fn opens(report: &Report) -> bool {
    breaker(State::Closed).on_report(report, 0).is_some_and(|state| *state.for_user(7777) != State::Closed)
}

#[test]
fn it_opens_at_the_rate_once_it_has_enough_calls() {
    let mut closed = breaker(State::Closed);
    assert_eq!(closed.on_report(&calls(&[(1..16, 1, Ok), (1..5, 1, Fault)]), 0), None);
    let open = State::Open { cause: Cause::Faults { failed: 5, calls: 20 }, until_ms: Some(7 + COOL_DOWN) };
    assert_eq!(closed.on_report(&calls(&[(9..10, 1, Fault)]), 7), Some(open));
    assert!(!opens(&calls(&[(1..82, 1, Ok), (1..20, 1, Fault)])));
}

#[test]
fn calls_leave_the_window() {
    let mut closed = breaker(State::Closed);
    assert_eq!(closed.on_report(&calls(&[(1..20, 1, Fault)]), 0), None);
    assert!(!closed.is_idle(119_999) && closed.is_idle(120_000));
    assert_eq!(closed.on_report(&calls(&[(1..20, 1, Fault)]), 120_000), None);
    assert!(closed.on_report(&calls(&[(1..2, 1, Fault)]), 239_999).is_some());
}

#[test]
fn error_results_open_it_only_at_ninety_percent_unless_they_count() {
    let half = calls(&[(1..11, 5, Ok), (1..11, 5, Error)]);
    assert!(!opens(&half));
    assert!(opens(&Report { settings: Settings { count_errors: true, ..settings() }, ..half }));
    assert!(opens(&calls(&[(1..11, 1, Ok), (1..11, 9, Error)])));
}

#[test]
fn one_user_cannot_open_it_for_others() {
    for count_errors in [false, true] {
        let opens =
            |groups: &[_]| opens(&Report { settings: Settings { count_errors, ..settings() }, ..calls(groups) });
        assert!(!opens(&[(1..2, 5000, Error)]) && !opens(&[(1..2, 5000, Fault)]));
        assert!(!opens(&[(1..2, 5000, Error), (2..3, 1, Error)]));
        assert!(!opens(&[(1..2, 5000, Fault), (2..3, 1, Ok)]));
        // Not by arriving after the table of users is full, either.
        assert!(!opens(&[(2..1000, 1, Ok), (1..2, 50_000, Error)]));
        assert!(!opens(&[(2..1000, 1, Ok), (1..2, 50_000, Fault)]));
    }
}

#[test]
fn one_users_faults_open_it_for_that_user_until_another_meets_them() {
    let state = breaker(State::Closed).on_report(&calls(&[(2..30, 1, Ok), (1..2, 10, Fault)]), 0).unwrap();
    assert_eq!((state.for_user(1).name(), state.for_user(2)), ("open_for_one_user", &State::Closed));
    let mut open = breaker(state);
    assert_eq!((open.on_report(&calls(&[(1..2, 30, Fault)]), 1), open.on_tick(COOL_DOWN)), (None, Some(State::Closed)));
    assert_eq!(open.on_report(&calls(&[(2..3, 1, Fault)]), 2).unwrap().name(), "open");
    assert!(opens(&calls(&[(1..3, 70, Ok), (1..3, 30, Fault)])));
    assert!(opens(&calls(&[(1..5000, 1, Fault)])));
}

#[test]
fn it_is_probed_after_the_cool_down_and_closes_or_opens_again() {
    let cause = Cause::Faults { failed: 20, calls: 20 };
    let mut open = breaker(State::Open { cause: cause.clone(), until_ms: Some(100) });
    let half_open = State::HalfOpen { cause: cause.clone() };
    assert_eq!(open.on_report(&calls(&[(1..99, 1, Ok)]), 0), None);
    assert_eq!((open.on_tick(99), open.on_tick(100)), (None, Some(half_open.clone())));

    let after = |groups: &[_]| breaker(half_open.clone()).on_report(&probes(groups), 0);
    assert_eq!(after(&[(1..2, 1, Ok), (2..3, 1, Error)]), Some(State::Closed));
    assert_eq!(after(&[(1..2, 1, Ok), (2..4, 1, Fault)]), Some(State::Open { cause, until_ms: Some(COOL_DOWN) }));

    let mut quiet = breaker(half_open);
    assert_eq!(quiet.on_tick(u64::MAX), None);
    assert_eq!(quiet.on_report(&probes(&[(1..2, 1, Ok)]), 0), None);
    assert_eq!((quiet.on_tick(9999), quiet.on_tick(10_000)), (None, Some(State::Closed)));
}

#[test]
fn one_users_failed_probes_open_it_again_only_if_nobody_succeeds() {
    for (cause, ending) in [(Cause::Errors { failed: 20, calls: 20 }, Error), (Cause::Limit("storm".into()), Fault)] {
        let mut half_open = breaker(State::HalfOpen { cause });
        assert_eq!(half_open.on_report(&probes(&[(1..2, 2, ending)]), 0), None);
        assert_eq!(half_open.on_tick(10_000).unwrap().name(), "open");
        assert_eq!(half_open.on_report(&probes(&[(2..3, 1, Ok)]), 1), None);
        assert_eq!(half_open.on_tick(10_000), Some(State::Closed));
    }
}

#[test]
fn a_limit_opens_it_and_stale_reports_and_operators_are_respected() {
    let surge = Report { limit: Some("storm".into()), ..calls(&[]) };
    assert_eq!(
        breaker(State::Closed).on_report(&surge, 0).unwrap().to_string(),
        "open: the limit `storm` was exceeded"
    );
    assert_eq!(Breaker::new(Standing { epoch: 1, ..Standing::default() }).on_report(&surge, 0), None);
    let held =
        breaker(State::Open { cause: Cause::Operator { by: "ann".into(), reason: String::new() }, until_ms: None });
    assert_eq!(held.on_tick(u64::MAX), None);
}
