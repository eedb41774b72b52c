//! Credentials and TLS files from the settings. No error quotes a value, which may be a secret.

use async_nats::{ConnectOptions, ServerAddr};

/// An empty field is not set.
#[derive(Default)]
pub(super) struct Access {
    user: String,
    password: String,
    password_file: String,
    token: String,
    token_file: String,
    credentials_file: String,
    nkey_file: String,
    tls_ca_file: String,
    tls_cert_file: String,
    tls_key_file: String,
}

impl Access {
    pub(super) fn keys(&mut self) -> [(&'static str, &mut String); 10] {
        [
            ("user", &mut self.user),
            ("password", &mut self.password),
            ("password_file", &mut self.password_file),
            ("token", &mut self.token),
            ("token_file", &mut self.token_file),
            ("credentials_file", &mut self.credentials_file),
            ("nkey_file", &mut self.nkey_file),
            ("tls_ca_file", &mut self.tls_ca_file),
            ("tls_cert_file", &mut self.tls_cert_file),
            ("tls_key_file", &mut self.tls_key_file),
        ]
    }

    pub(super) async fn apply(
        &self,
        options: ConnectOptions,
        servers: &[ServerAddr],
    ) -> Result<ConnectOptions, String> {
        self.secure(self.sign_in(options, servers).await?).await
    }

    async fn sign_in(
        &self,
        options: ConnectOptions,
        servers: &[ServerAddr],
    ) -> Result<ConnectOptions, String> {
        let secrets = [
            ("password", &self.password),
            ("password_file", &self.password_file),
            ("token", &self.token),
            ("token_file", &self.token_file),
            ("credentials_file", &self.credentials_file),
            ("nkey_file", &self.nkey_file),
        ];
        let mut given = secrets.into_iter().filter(|(_, value)| !value.is_empty());
        let first = given.next();
        if first.is_some_and(|(key, _)| key.starts_with("password")) == self.user.is_empty() {
            return Err("its settings need both `user` and a password, or neither".into());
        }
        let Some((key, value)) = first else {
            return Ok(options);
        };
        if let Some((other, _)) = given.next() {
            return Err(format!(
                "both `{key}` and `{other}` give credentials; keep one"
            ));
        }
        if servers.iter().any(|it| it.username().is_some()) {
            return Err(format!(
                "both the URL and `{key}` give credentials; keep one"
            ));
        }
        let secret = match key.ends_with("_file") {
            true => read(key, value).await?,
            false => value.clone(),
        };
        match key {
            "password" | "password_file" => {
                Ok(options.user_and_password(self.user.clone(), secret))
            }
            "token" | "token_file" => Ok(options.token(secret)),
            #[cfg(feature = "nkeys")]
            "nkey_file" => Ok(options.nkey(secret.trim().to_owned())),
            #[cfg(feature = "nkeys")]
            "credentials_file" => (options.credentials(&format!("{secret}\n")))
                .map_err(|_| "`credentials_file` does not hold a user's JWT and seed".into()),
            _ => Err(format!("`{key}` needs Callboard's `nats-nkeys` feature")),
        }
    }

    /// The client reads these files for each connection. Reading them here names a wrong path at once.
    async fn secure(&self, mut options: ConnectOptions) -> Result<ConnectOptions, String> {
        let (authority, certificate, key) =
            (&self.tls_ca_file, &self.tls_cert_file, &self.tls_key_file);
        if !authority.is_empty() {
            read("tls_ca_file", authority).await?;
            options = options.add_root_certificates(authority.into());
        }
        if certificate.is_empty() != key.is_empty() {
            return Err(
                "its settings need both `tls_cert_file` and `tls_key_file`, or neither".into(),
            );
        }
        if !certificate.is_empty() {
            read("tls_cert_file", certificate).await?;
            read("tls_key_file", key).await?;
            options = options.add_client_certificate(certificate.into(), key.into());
        }
        Ok(options)
    }
}

async fn read(key: &str, path: &str) -> Result<String, String> {
    let text = tokio::fs::read_to_string(path).await;
    let text = text.map_err(|error| format!("`{key}` cannot be read: {error}"))?;
    match text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n'])
    {
        "" => Err(format!("`{key}` is empty")),
        text => Ok(text.to_owned()),
    }
}
