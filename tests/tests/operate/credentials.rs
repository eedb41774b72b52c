//! Credentials and TLS files from the settings.

use base64::prelude::*;
use callboard_tests::assert_mentions;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;
use test_brokers::Nats;

use crate::shop::{NATS_URL, Ran, Shop};

const SECRET: &str = " hunter2 ";

fn file(folder: &TempDir, name: &str, text: &str) -> String {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

async fn check(url: &str, settings: &[(&str, &str)]) -> Ran {
    let state = TempDir::new().unwrap();
    let shop = Shop::default()
        .with(NATS_URL, url)
        .with("CALLBOARD_STATE_DIR", state.path().to_str().unwrap());
    let set = |shop: Shop, (key, value): &(&str, &str)| {
        shop.with(&format!("CALLBOARD__BROKERS__NATS__{key}"), value)
    };
    let ran = settings.iter().fold(shop, set).run("check").await;
    assert!(!format!("{ran:?}").contains(SECRET.trim()), "{ran:?}");
    ran
}

#[tokio::test]
async fn nats_takes_each_kind_of_credentials() {
    let (folder, key) = (TempDir::new().unwrap(), nkeys::KeyPair::new_user());
    let secret = file(&folder, "secret", &format!("\u{feff}{SECRET}\r\n"));
    let seed = file(&folder, "seed", &format!("{}\n", key.seed().unwrap()));
    let users = format!(
        "users: [{{ user: ann, password: {SECRET:?} }}, {{ nkey: {} }}]",
        key.public_key()
    );
    let by_user = Nats::with_config(&format!("authorization {{ {users} }}"));
    let by_token = Nats::with_config(&format!("authorization {{ token: {SECRET:?} }}"));
    for (nats, settings) in [
        (&by_user, &[("USER", "ann"), ("PASSWORD", SECRET)][..]),
        (&by_user, &[("USER", "ann"), ("PASSWORD_FILE", &secret)]),
        (&by_user, &[("NKEY_FILE", &seed)]),
        (&by_token, &[("TOKEN", SECRET)]),
        (&by_token, &[("TOKEN_FILE", &secret)]),
    ] {
        check(&nats.url(), settings).await.exits(0);
    }

    let empty = file(&folder, "empty", "\n");
    for (settings, mistake) in [
        (
            &[("USER", "bob"), ("PASSWORD", SECRET)][..],
            "authorization violation",
        ),
        (&[("USER", "ann")], "`user` and a password"),
        (&[("PASSWORD", SECRET)], "`user` and a password"),
        (
            &[("TOKEN", SECRET), ("TOKEN_FILE", &secret)],
            "`token` and `token_file`",
        ),
        (&[("TOKEN_FILE", "/nowhere")], "`token_file` cannot be read"),
        (&[("TOKEN_FILE", &empty)], "`token_file` is empty"),
        (&[("CREDENTIALS_FILE", &secret)], "`credentials_file`"),
        (&[("TLS_CERT_FILE", &secret)], "`tls_key_file`"),
        (
            &[("TLS_CA_FILE", "/nowhere")],
            "`tls_ca_file` cannot be read",
        ),
    ] {
        assert_mentions(
            check(&by_user.url(), settings).await.exits(1).err,
            &[mistake],
        );
    }
    let url = by_user.url().replace("://", "://ann:old@");
    assert_mentions(
        check(&url, &[("TOKEN", SECRET)]).await.exits(1).err,
        &["the URL and `token`"],
    );
}

/// A NATS JWT in which `issuer` vouches for `subject`.
fn jwt(issuer: &nkeys::KeyPair, subject: &nkeys::KeyPair, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let claims =
        json!({ "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims];
    let text = parts
        .map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()))
        .join(".");
    let signature = issuer.sign(text.as_bytes()).unwrap();
    format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[tokio::test]
async fn nats_takes_a_credentials_file_that_its_operator_vouches_for() {
    let (operator, account) = (
        nkeys::KeyPair::new_operator(),
        nkeys::KeyPair::new_account(),
    );
    let limits = json!({ "conn": -1, "subs": -1, "data": -1, "payload": -1 });
    let nats = Nats::custom(&format!(
        "operator: {:?}\nresolver: MEMORY\nresolver_preload: {{ {}: {:?} }}",
        jwt(&operator, &operator, json!({ "type": "operator" })),
        account.public_key(),
        jwt(
            &operator,
            &account,
            json!({ "type": "account", "limits": limits })
        ),
    ));
    let (folder, user) = (TempDir::new().unwrap(), nkeys::KeyPair::new_user());
    let seed = user.seed().unwrap();
    let credentials = |issuer| {
        let claims = json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 });
        format!(
            "-----BEGIN NATS USER JWT-----\n{}\n------END NATS USER JWT------\n\n\
             -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n",
            jwt(issuer, &user, claims)
        )
    };
    let (good, stranger) = (credentials(&account), nkeys::KeyPair::new_account());
    let from_windows = format!("\u{feff}{}", good.replace('\n', "\r\n"));
    for (text, code) in [(good, 0), (from_windows, 0), (credentials(&stranger), 1)] {
        let path = file(&folder, "user.creds", &text);
        let ran = check(&nats.url(), &[("CREDENTIALS_FILE", &path)])
            .await
            .exits(code);
        assert_eq!(
            ran.err.contains("authorization violation"),
            code == 1,
            "{ran:?}"
        );
        assert!(!format!("{ran:?}").contains(&seed));
    }
}

#[tokio::test]
async fn nats_takes_an_authority_and_a_client_certificate() {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (authority.distinguished_name).push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (folder, key) = (TempDir::new().unwrap(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    let certificate = certificate.signed_by(&key, &authority).unwrap();
    let ca = file(&folder, "ca", &authority.pem());
    let certificate = file(&folder, "certificate", &certificate.pem());
    let key = file(&folder, "key", &key.serialize_pem());
    let nats = Nats::with_config(&format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}"
    ));
    let all = [
        ("TLS_CA_FILE", &*ca),
        ("TLS_CERT_FILE", &certificate),
        ("TLS_KEY_FILE", &key),
    ];
    check(&nats.url(), &all).await.exits(0);
    check(&nats.url(), &all[..1]).await.exits(1);
    check(&nats.url(), &all[1..]).await.exits(1);
    // Files for TLS never let a connection go without it.
    let plain = Nats::start();
    check(&plain.url(), &all).await.exits(1);
}
