//! Downloads, made once per user and shared by every test process.

use std::{
    env,
    fs::{self, File},
    path::{self, Path, PathBuf},
    process::Command,
};

/// The path in an environment variable, made absolute because brokers run in folders of their own.
pub(crate) fn path_from_env(variable: &str) -> Option<PathBuf> {
    path::absolute(env::var_os(variable)?).ok()
}

/// The cached folder `name`. If it is missing, the command from `fetch` fills it first.
///
/// `advice` tells the reader of a failure what to install.
pub(crate) fn folder(name: &str, advice: &str, fetch: impl FnOnce(&Path) -> Command) -> PathBuf {
    let cache = path_from_env("XDG_CACHE_HOME")
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .expect("set HOME or XDG_CACHE_HOME, so that brokers can be cached")
        .join("callboard");
    let folder = cache.join(name);
    if folder.is_dir() {
        return folder;
    }

    let _lock = fs::create_dir_all(&cache)
        .and_then(|()| File::create(cache.join(format!("{name}.lock"))))
        .and_then(|file| file.lock().map(|()| file))
        .unwrap_or_else(|error| panic!("cannot lock {}: {error}", cache.display()));
    if folder.is_dir() {
        return folder;
    }

    // The folder appears whole or not at all, so an interrupted download is never taken for done.
    let scratch = tempfile::tempdir_in(&cache).expect("the cache is writable");
    let partial = scratch.path().join(name);
    let mut command = fetch(&partial);
    let output = command
        .current_dir(&scratch)
        .output()
        .unwrap_or_else(|error| panic!("cannot fetch {name}: {error}. {advice}\n{command:?}"));
    assert!(
        output.status.success(),
        "cannot fetch {name}: {}. {advice}\n{command:?}\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    fs::rename(&partial, &folder)
        .unwrap_or_else(|error| panic!("cannot create {}: {error}", folder.display()));
    folder
}

/// Copies the jars that `pom` needs into `folder`.
pub(crate) fn maven(pom: &str, folder: &Path) -> Command {
    let mut maven = Command::new("mvn");
    maven
        .args(["-B", "-q", "-f", pom, "dependency:copy-dependencies"])
        .args(["-DincludeScope=runtime", "-Dmdep.prependGroupId=true"])
        .arg(format!("-DoutputDirectory={}", folder.display()));
    maven
}
