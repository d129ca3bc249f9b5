//! The first process of a gVisor sandbox, as a program of its own, so that no image has to be pulled for it.
//!
//! It ignores SIGCHLD, which has the kernel reap the pod's orphans, and then sleeps.

use std::io;

#[cfg(target_arch = "x86_64")]
const MACHINE: Option<(u16, &[u8])> = Some((
    libc::EM_X86_64,
    &[
        0x31, 0xd2, // xor edx, edx
        0x52, 0x52, 0x52, // push rdx, three times: the mask, the restorer and the flags
        0x6a, 0x01, // push SIG_IGN
        0x48, 0x89, 0xe6, // mov rsi, rsp
        0xbf, 17, 0, 0, 0, // mov edi, SIGCHLD
        0x41, 0xba, 8, 0, 0, 0, // mov r10d, 8
        0xb8, 13, 0, 0, 0, // mov eax, rt_sigaction
        0x0f, 0x05, // syscall
        0xb8, 34, 0, 0, 0, // again: mov eax, pause
        0x0f, 0x05, // syscall
        0xeb, 0xf7, // jmp again
    ],
));

#[cfg(target_arch = "aarch64")]
const MACHINE: Option<(u16, &[u8])> = Some((
    libc::EM_AARCH64,
    &[
        0x29, 0x00, 0x80, 0xd2, // mov x9, SIG_IGN
        0xff, 0x7f, 0xbf, 0xa9, // stp xzr, xzr, [sp, -16]!
        0xe9, 0x7f, 0xbf, 0xa9, // stp x9, xzr, [sp, -16]!
        0x20, 0x02, 0x80, 0xd2, // mov x0, SIGCHLD
        0xe1, 0x03, 0x00, 0x91, // mov x1, sp
        0x02, 0x00, 0x80, 0xd2, // mov x2, 0
        0x03, 0x01, 0x80, 0xd2, // mov x3, 8
        0xc8, 0x10, 0x80, 0xd2, // mov x8, rt_sigaction
        0x01, 0x00, 0x00, 0xd4, // svc 0
        0x00, 0x00, 0x80, 0xd2, // again: mov x0, 0
        0x01, 0x00, 0x80, 0xd2, // mov x1, 0
        0x03, 0x00, 0x80, 0xd2, // mov x3, 0
        0x28, 0x09, 0x80, 0xd2, // mov x8, ppoll
        0x01, 0x00, 0x00, 0xd4, // svc 0
        0xfb, 0xff, 0xff, 0x17, // b again
    ],
));

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const MACHINE: Option<(u16, &[u8])> = None;

/// A static ELF executable with one segment, which holds the headers and the code.
pub fn program() -> io::Result<Vec<u8>> {
    const ADDRESS: u64 = 0x40_0000;
    const FILE_HEADER: u16 = 64;
    const SEGMENT_HEADER: u16 = 56;
    let (machine, code) = MACHINE.ok_or_else(|| io::Error::other("gVisor runs only on x86-64 and arm64"))?;
    let headers = u64::from(FILE_HEADER + SEGMENT_HEADER);
    let size = headers + code.len() as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    // The type, the machine and the version.
    file.extend([libc::ET_EXEC, machine, 1, 0].into_iter().flat_map(u16::to_le_bytes));
    // The entry, and where the tables of segments and sections are.
    file.extend([ADDRESS + headers, FILE_HEADER.into(), 0].into_iter().flat_map(u64::to_le_bytes));
    // No flags, the sizes of the headers, one segment and no section.
    file.extend([0, 0, FILE_HEADER, SEGMENT_HEADER, 1, 0, 0, 0].into_iter().flat_map(u16::to_le_bytes));
    file.extend([libc::PT_LOAD, libc::PF_R | libc::PF_X].into_iter().flat_map(u32::to_le_bytes));
    // The segment's offset, addresses, sizes and alignment.
    file.extend([0, ADDRESS, ADDRESS, size, size, 0x1_0000].into_iter().flat_map(u64::to_le_bytes));
    file.extend(code);
    Ok(file)
}
