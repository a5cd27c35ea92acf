//! Landlock for files and signals, and seccomp for the rest.

use std::{collections::BTreeMap, error::Error};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::{Confinement, MISSING};

/// Ways round the rest, ways out of its process group, and what only root could do.
const REFUSED: &[libc::c_long] = &[
    libc::SYS_io_uring_setup,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_open_by_handle_at,
    libc::SYS_setns,
    libc::SYS_unshare,
    libc::SYS_setsid,
    libc::SYS_setpgid,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_settimeofday,
    libc::SYS_clock_settime,
    libc::SYS_sethostname,
    libc::SYS_fanotify_init,
];
/// `fchmodat2`, on every architecture.
const FCHMODAT2: libc::c_long = 452;
/// Landlock does not cover these, so they are refused where nothing may be written.
const METADATA: &[libc::c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

pub(super) fn confine(confinement: &Confinement) -> Result<(), String> {
    files(confinement).and_then(|()| calls(confinement)).map_err(|error| format!("{MISSING} ({error})"))
}

fn files(Confinement { grants, list }: &Confinement) -> Result<(), Box<dyn Error>> {
    let (read, all) = (AccessFs::from_read(ABI::V5), AccessFs::from_all(ABI::V5));
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V3))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rules(path_beneath_rules(list, AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(&grants.read, read))?
        .add_rules(path_beneath_rules(["/dev/null"], all))?
        .add_rules(path_beneath_rules(&grants.write, all & !(AccessFs::MakeBlock | AccessFs::MakeChar)))?
        .restrict_self()?;
    Ok(())
}

fn calls(Confinement { grants, .. }: &Confinement) -> Result<(), Box<dyn Error>> {
    let refused = REFUSED.iter().chain(METADATA.iter().filter(|_| grants.write.is_empty()));
    let mut rules = BTreeMap::from_iter(refused.map(|&call| (call, Vec::new())));
    // Even with the network, it gets no local socket, such as Docker's.
    let is_not = |family: libc::c_int| {
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, family.unsigned_abs().into())
    };
    let other = SeccompRule::new(vec![is_not(libc::AF_INET)?, is_not(libc::AF_INET6)?, is_not(libc::AF_NETLINK)?])?;
    rules.insert(libc::SYS_socket, if grants.network { vec![other] } else { Vec::new() });
    // One of a pair of datagram sockets can send to any address. `SOCK_RAW` makes such a pair too.
    let is_datagram = SeccompCondition::new(
        1,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(0xe),
        libc::SOCK_DGRAM.unsigned_abs().into(),
    )?;
    rules.insert(libc::SYS_socketpair, vec![SeccompRule::new(vec![is_datagram])?]);
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM.unsigned_abs()),
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
