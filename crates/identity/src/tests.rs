use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;

fn root(byte: u8) -> Root {
    Root::new(&[byte; 32]).unwrap()
}

fn token(expires: u64) -> AgentToken {
    AgentToken {
        user: "ann".into(),
        tenant: "acme".into(),
        scopes: vec!["a".into(), "b".into()],
        expires,
        ..Default::default()
    }
}

#[tokio::test]
async fn only_live_tokens_of_the_same_root_verify() {
    let keys = root(b'a').keyring("support", &KeyVersions { issuer: vec![1], ..Default::default() }).unwrap();
    let verifier = Verifier::new(&Trust::default(), Some(&keys), &[], None);
    let soon = unix_seconds() + 60;
    let caller = verifier.verify(root(b'a').mint(token(soon), 1).unwrap().as_bytes()).await.unwrap();
    assert_eq!((caller.user.as_str(), caller.tenant.as_str(), caller.scopes.len()), ("ann", "acme", 2));

    for (token, reason) in [
        (root(b'a').mint(token(unix_seconds() - 1), 1).unwrap(), "expired"),
        (root(b'b').mint(token(soon), 1).unwrap(), "does not list"),
        (root(b'a').mint(token(soon), 2).unwrap(), "does not list"),
        (keys.statement(&caller, "pawlgate").unwrap(), "does not list"),
    ] {
        let error = verifier.verify(token.as_bytes()).await.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn extra_claims_cannot_stand_in_for_the_real_ones() {
    let claims = json!({"conversation": "other"}).as_object().unwrap().clone();
    assert!(matches!(root(b'a').mint(AgentToken { claims, ..token(1) }, 1), Err(Error::ReservedClaim(_))));
}

#[test]
fn a_seal_opens_only_as_its_own_kind_and_under_its_own_key() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Kind<const N: u8>(String);
    impl<const N: u8> Sealed for Kind<N> {
        const KIND: &str = if N == 0 { "one" } else { "two" };
    }
    let keys = |policy, current| root(b'a').keyring(policy, &KeyVersions { current, ..Default::default() }).unwrap();
    let sealed = keys("support", 1).seal(&Kind::<0>("x".into()));
    assert_eq!(keys("support", 1).open(sealed.as_bytes()), Some(Kind::<0>("x".into())));
    assert_eq!(keys("support", 1).open::<Kind<1>>(sealed.replace("pawl_one", "pawl_two").as_bytes()), None);
    assert_eq!(keys("billing", 1).open::<Kind<0>>(sealed.as_bytes()), None);
    assert_eq!(keys("support", 2).open::<Kind<0>>(sealed.as_bytes()), None);
    assert_eq!(root(b'a').open::<Kind<0>>(sealed.as_bytes()), None);
    assert_eq!(keys("support", 1).fact_key(), keys("support", 2).fact_key());
}

#[test]
fn claims_are_found_by_name_or_path() {
    let names = ClaimNames {
        tenant: Some("https://x.example/org".into()),
        roles: Some("realm.roles".into()),
        ..Default::default()
    };
    let claims =
        json!({"sub": 7, "https://x.example/org": "acme", "realm": {"roles": ["a"]}, "scp": ["r"], "act": {"act": {}}});
    let caller = Caller::from_claims(claims, &names, [0; 32]).unwrap();
    assert_eq!((caller.user.as_str(), caller.tenant.as_str(), caller.delegation_depth), ("7", "acme", 2));
    assert_eq!((caller.roles, caller.scopes), (vec!["a".to_owned()], vec!["r".to_owned()]));
    assert!(Caller::from_claims(json!({"sub": "ann"}), &names, [0; 32]).unwrap_err().contains("names its tenant"));
}
