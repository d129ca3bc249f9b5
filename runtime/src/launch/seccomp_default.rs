//! The RuntimeDefault seccomp profile: the calls that ordinary programs make, and those that a capability is for.

use super::capabilities;
use super::seccomp::{Condition, Profile, Rule};

const FILES: &str = "access cachestat chdir chmod chown chown32 close close_range copy_file_range creat dup dup2 dup3 \
    faccessat faccessat2 fadvise64 fadvise64_64 fallocate fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown \
    fchown32 fchownat fcntl fcntl64 fdatasync fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstat64 \
    fstatat64 fstatfs fstatfs64 fsync ftruncate ftruncate64 futimesat getcwd getdents getdents64 getxattr getxattrat \
    inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents \
    io_pgetevents_time64 io_setup io_submit ioctl lchown lchown32 lgetxattr link linkat listmount listxattr \
    listxattrat llistxattr _llseek lremovexattr lseek lsetxattr lstat lstat64 mkdir mkdirat mknod mknodat \
    name_to_handle_at newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read \
    readahead readlink readlinkat readv removexattr removexattrat rename renameat renameat2 rmdir sendfile sendfile64 \
    setxattr setxattrat splice stat stat64 statfs statfs64 statmount statx symlink symlinkat sync sync_file_range \
    sync_file_range2 syncfs tee truncate truncate64 umask unlink unlinkat utime utimensat utimensat_time64 utimes \
    vmsplice write writev";
const MEMORY: &str = "brk madvise map_shadow_stack membarrier memfd_create memfd_secret mincore mlock mlock2 mlockall \
    mmap mmap2 mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect \
    process_mrelease process_vm_readv process_vm_writev remap_file_pages";
const PROCESSES: &str = "capget capset execve execveat exit exit_group fork get_robust_list get_thread_area getcpu \
    getegid getegid32 geteuid geteuid32 getgid getgid32 getgroups getgroups32 getpgid getpgrp getpid getppid \
    getpriority getrandom getresgid getresgid32 getresuid getresuid32 getrlimit getrusage getsid gettid getuid \
    getuid32 ioprio_get ioprio_set landlock_add_rule landlock_create_ruleset landlock_restrict_self pidfd_open prctl \
    prlimit64 ptrace rseq sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr \
    sched_getparam sched_getscheduler sched_rr_get_interval sched_rr_get_interval_time64 sched_setaffinity \
    sched_setattr sched_setparam sched_setscheduler sched_yield seccomp set_robust_list set_thread_area \
    set_tid_address setfsgid setfsgid32 setfsuid setfsuid32 setgid setgid32 setgroups setgroups32 setpgid setpriority \
    setregid setregid32 setresgid setresgid32 setresuid setresuid32 setreuid setreuid32 setrlimit setsid setuid \
    setuid32 sysinfo ugetrlimit uname uretprobe vfork wait4 waitid waitpid";
const SIGNALS_AND_TIME: &str = "adjtimex alarm clock_adjtime clock_adjtime64 clock_getres clock_getres_time64 \
    clock_gettime clock_gettime64 clock_nanosleep clock_nanosleep_time64 getitimer gettimeofday kill nanosleep pause \
    pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn \
    rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo setitimer sigaltstack signalfd signalfd4 \
    sigprocmask sigreturn tgkill time timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64 \
    timer_settime timer_settime64 timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime timerfd_settime64 \
    times tkill";
const WAITING_AND_IPC: &str = "epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_pwait epoll_pwait2 epoll_wait \
    epoll_wait_old eventfd eventfd2 futex futex_requeue futex_time64 futex_wait futex_waitv futex_wake ipc \
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedreceive_time64 mq_timedsend mq_timedsend_time64 mq_unlink \
    msgctl msgget msgrcv msgsnd _newselect poll ppoll ppoll_time64 pselect6 pselect6_time64 select semctl semget \
    semop semtimedop semtimedop_time64 shmat shmctl shmdt shmget";
const NETWORK: &str = "accept accept4 bind connect getpeername getsockname getsockopt listen recv recvfrom recvmmsg \
    recvmmsg_time64 recvmsg send sendmmsg sendmsg sendto setsockopt shutdown socketpair";
const PROCESSOR: &str = "arch_prctl arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush modify_ldt \
    riscv_flush_icache riscv_hwprobe set_tls";

const BY_CAPABILITY: [(&str, &str); 14] = [
    ("BPF", "bpf"),
    ("DAC_READ_SEARCH", "open_by_handle_at"),
    ("PERFMON", "perf_event_open"),
    ("SYSLOG", "syslog"),
    (
        "SYS_ADMIN",
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie mount mount_setattr move_mount \
         open_tree perf_event_open quotactl quotactl_fd setdomainname sethostname setns syslog umount umount2 unshare",
    ),
    ("SYS_BOOT", "reboot"),
    ("SYS_CHROOT", "chroot"),
    ("SYS_MODULE", "delete_module finit_module init_module"),
    ("SYS_NICE", "get_mempolicy mbind set_mempolicy set_mempolicy_home_node"),
    ("SYS_PACCT", "acct"),
    ("SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("SYS_RAWIO", "ioperm iopl"),
    ("SYS_TIME", "clock_settime clock_settime64 settimeofday stime"),
    ("SYS_TTY_CONFIG", "vhangup"),
];

/// AF_MCTP.
const LAST_SOCKET_FAMILY: i32 = 45;

/// The kinds of program that this processor runs besides its own.
const OTHER_ARCHITECTURES: &[&str] = if cfg!(target_arch = "x86_64") {
    &["SCMP_ARCH_X86", "SCMP_ARCH_X32"]
} else if cfg!(target_arch = "aarch64") {
    &["SCMP_ARCH_ARM"]
} else {
    &[]
};

fn allow(names: &str) -> Rule {
    Rule {
        names: names.split_whitespace().map(String::from).collect(),
        action: "SCMP_ACT_ALLOW".into(),
        ..Rule::default()
    }
}

fn allow_if(name: &str, op: &str, value: u64) -> Rule {
    Rule { args: Some(vec![Condition { index: 0, value, value_two: 0, op: op.into() }]), ..allow(name) }
}

pub fn profile(held: u64) -> Profile {
    let holds = |name| capabilities::bit(name).is_some_and(|bit| held & bit != 0);
    let mut rules =
        Vec::from([FILES, MEMORY, PROCESSES, SIGNALS_AND_TIME, WAITING_AND_IPC, NETWORK, PROCESSOR].map(allow));
    // Any x86 process can make this 32-bit call, whose socket family is in memory that a filter cannot see.
    rules.insert(0, Rule { action: "SCMP_ACT_ERRNO".into(), errno_ret: Some(libc::ENOSYS), ..allow("socketcall") });
    rules.extend(BY_CAPABILITY.iter().filter(|(capability, _)| holds(capability)).map(|(_, names)| allow(names)));
    // AF_ALG opens the kernel's crypto code to anyone, and a vsock reaches the hypervisor. The other families are
    // listed, since "all but these" would pass a number that differs only in the upper half, which the kernel ignores.
    rules.push(allow_if("socket", "SCMP_CMP_LT", libc::AF_ALG as u64));
    let later = (libc::AF_ALG + 1..=LAST_SOCKET_FAMILY).filter(|family| *family != libc::AF_VSOCK);
    rules.extend(later.map(|family| allow_if("socket", "SCMP_CMP_EQ", family as u64)));
    rules
        .extend([0, 8, 0x2_0000, 0x2_0008, 0xffff_ffff].map(|persona| allow_if("personality", "SCMP_CMP_EQ", persona)));
    if !holds("SYS_ADMIN") {
        const NEW_NAMESPACES: u64 = 0x7e02_0000;
        rules.push(allow_if("clone", "SCMP_CMP_MASKED_EQ", NEW_NAMESPACES));
        // A filter cannot see clone3's flags, and libc falls back on clone only after this error.
        rules.push(Rule { action: "SCMP_ACT_ERRNO".into(), errno_ret: Some(libc::ENOSYS), ..allow("clone3") });
    }
    Profile {
        default_action: "SCMP_ACT_ERRNO".into(),
        default_errno_ret: None,
        architectures: Some(OTHER_ARCHITECTURES.iter().map(|name| name.to_string()).collect()),
        syscalls: Some(rules),
    }
}
