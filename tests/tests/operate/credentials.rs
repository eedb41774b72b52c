//! Credentials and TLS files from the settings.

use callboard_tests::assert_mentions;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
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
    let secret = file(&folder, "secret", &format!("{SECRET}\r\n"));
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
