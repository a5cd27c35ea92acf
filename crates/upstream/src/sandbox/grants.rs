//! What a command may read and write: what its policy grants, and what any program needs to start.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use policy::Sandbox;

use super::Confinement;

/// Not all of `/etc` or `/proc`, which hold secrets and others' command lines.
const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /dev/zero /dev/random /dev/urandom \
    /etc/alternatives /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/localtime /etc/timezone /etc/os-release /etc/debian_version /etc/passwd /etc/group \
    /etc/nsswitch.conf /etc/hosts /etc/host.conf /etc/resolv.conf /etc/gai.conf /etc/services /etc/protocols /etc/mime.types /etc/gitconfig /etc/gitattributes \
    /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/ca-trust /etc/ca-certificates /etc/fonts \
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/version /proc/filesystems /proc/sys/vm /sys/devices/system/cpu /sys/fs/cgroup /sys/kernel/mm";

/// `private` stays out of any folder that is granted for reading.
pub(crate) fn of(
    written: &Sandbox,
    program: &Path,
    arguments: &[String],
    cwd: &Path,
    private: &[PathBuf],
) -> Result<Confinement, String> {
    let private = Vec::from_iter(private.iter().filter_map(|path| path.canonicalize().ok()));
    check(written, &private)?;
    written.write.iter().for_each(|folder| _ = fs::create_dir_all(folder));
    // A script is named as an argument.
    let scripts =
        arguments.iter().filter_map(|argument| cwd.join(argument).canonicalize().ok()).filter(|path| path.is_file());
    let needed = SYSTEM.split_whitespace().map(PathBuf::from).chain(installation(program)).chain(scripts);
    let needed = needed
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| !private.iter().any(|private| path.starts_with(private)));
    let mut confinement = Confinement {
        grants: Sandbox { read: vec!["/proc/self".into()], write: Vec::new(), network: written.network },
        list: Vec::new(),
    };
    let Confinement { grants, list } = &mut confinement;
    needed.chain(written.read.iter().cloned()).for_each(|path| grant(&path, &private, &mut grants.read, list));
    grants.write.extend(written.write.iter().filter_map(|path| path.canonicalize().ok()));
    Ok(confinement)
}

pub(crate) fn check(written: &Sandbox, private: &[PathBuf]) -> Result<(), String> {
    for grant in written.read.iter().chain(&written.write) {
        if let Some(own) = private.iter().find(|own| held(own, std::slice::from_ref(grant)).is_some()) {
            return Err(format!(
                "{} cannot be granted, since {} is the enforcer's own",
                grant.display(),
                own.display()
            ));
        }
    }
    // A folder that was granted piece by piece would take no new file, and leave a command's work half done.
    written.write.iter().try_for_each(|folder| match held(folder, private) {
        Some(held) => Err(format!(
            "`write` grants {}, which holds the enforcer's {}; keep that elsewhere, or grant less",
            folder.display(),
            held.display()
        )),
        None => Ok(()),
    })
}

/// The first of `paths` that is `folder` or lies within it. They need not exist yet.
pub fn held<'a>(folder: &Path, paths: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let folder = folder.canonicalize().ok()?;
    paths.iter().find(|path| {
        path.canonicalize().or_else(|_| std::path::absolute(path)).is_ok_and(|path| path.starts_with(&folder))
    })
}

/// A rule covers all beneath it, so a folder that holds something private is granted piece by piece.
fn grant(path: &Path, private: &[PathBuf], granted: &mut Vec<PathBuf>, list: &mut Vec<PathBuf>) {
    let Ok(path) = path.canonicalize() else { return };
    if !private.iter().any(|private| private.starts_with(&path) && *private != path) {
        return granted.push(path);
    }
    let entries = fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
    entries
        .filter(|entry| !entry.is_symlink() && !private.contains(entry))
        .for_each(|entry| grant(&entry, private, granted, list));
    list.push(path);
}

/// The program, its interpreter, and the folders that they were installed in: those above a `bin`.
fn installation(program: &Path) -> Vec<PathBuf> {
    let mut first = String::new();
    File::open(program).and_then(|file| BufReader::new(file.take(512)).read_line(&mut first)).ok();
    let interpreter =
        first.strip_prefix("#!").into_iter().flat_map(str::split_whitespace).filter_map(|word| which::which(word).ok());
    let programs = Vec::from_iter(
        interpreter.chain([program.into()]).flat_map(|path| path.canonicalize().into_iter().chain([path])),
    );
    let home = std::env::home_dir().unwrap_or_default();
    let prefix = |path: &PathBuf| {
        Some(path.parent().filter(|bin| bin.ends_with("bin") || bin.ends_with("shims"))?.parent()?.to_owned())
    };
    let prefixes = programs
        .iter()
        .filter_map(prefix)
        .filter(|prefix| !home.starts_with(prefix) && !prefix.ends_with(".local") && !prefix.ends_with(".cargo"));
    prefixes.chain(programs.iter().cloned()).collect()
}
