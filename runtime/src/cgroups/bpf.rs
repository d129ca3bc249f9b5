//! The device filter of cgroup v2, a BPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::devices::Rule;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x54;
const SHIFT_RIGHT: u8 = 0x74;
const SET: u8 = 0xb7;
const JUMP_IF_DIFFERENT: u8 = 0x56;
const JUMP_IF_ANY_BIT: u8 = 0x46;
const EXIT: u8 = 0x95;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: u32,
}

fn with(code: u8, register: u8, value: u32) -> Instruction {
    Instruction { code, registers: register, offset: 0, value }
}

fn program(rules: &[Rule]) -> Vec<Instruction> {
    let load = |register, offset| Instruction { offset, ..with(LOAD_WORD, register | CONTEXT << 4, 0) };
    // The context is three words: access << 16 | kind, major, minor.
    let mut all = vec![load(KIND, 0), with(AND, KIND, 0xffff), load(ACCESS, 0), with(SHIFT_RIGHT, ACCESS, 16)];
    all.extend([load(MAJOR, 4), load(MINOR, 8)]);
    for rule in rules {
        let withheld = [('m', 1), ('r', 2), ('w', 4)].into_iter().filter(|(letter, _)| !rule.access.contains(*letter));
        let mut tests = vec![with(JUMP_IF_DIFFERENT, KIND, if rule.kind == 'b' { 1 } else { 2 })];
        tests.extend(withheld.map(|(_, bit)| with(JUMP_IF_ANY_BIT, ACCESS, bit)));
        tests.extend(rule.major.map(|major| with(JUMP_IF_DIFFERENT, MAJOR, major)));
        tests.extend(rule.minor.map(|minor| with(JUMP_IF_DIFFERENT, MINOR, minor)));
        // A failed test jumps to the next rule.
        let count = tests.len() as i16;
        all.extend(tests.into_iter().zip(0..).map(|(test, at)| Instruction { offset: count - at + 1, ..test }));
        all.extend([with(SET, RESULT, 1), with(EXIT, 0, 0)]);
    }
    all.extend([with(SET, RESULT, 0), with(EXIT, 0, 0)]);
    all
}

fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads `size_of::<T>()` bytes of a live value, and what it points to outlives the call.
    crate::sys::check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) }).map(|fd| fd as i32)
}

/// The program lasts as long as the group.
pub fn attach(group: &File, rules: &[Rule]) -> io::Result<()> {
    const PROGRAM_LOAD: i32 = 5;
    const PROGRAM_ATTACH: i32 = 8;
    const DEVICE_PROGRAM: u32 = 15;
    const DEVICE_HOOK: u32 = 6;
    const ALLOW_MULTIPLE: u32 = 2;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        license: u64,
    }

    let instructions = program(rules);
    let load = Load {
        kind: DEVICE_PROGRAM,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: a successful load returns a new descriptor that nothing else owns.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &load)?) };
    bpf(PROGRAM_ATTACH, &[group.as_raw_fd() as u32, loaded.as_raw_fd() as u32, DEVICE_HOOK, ALLOW_MULTIPLE]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rules: &[Rule], kind: u32, access: u32, major: u32, minor: u32) -> bool {
        let program = program(rules);
        let context = [access << 16 | kind, major, minor];
        let mut registers = [0; 6];
        let mut at = 0;
        loop {
            let Instruction { code, registers: named, offset, value } = program[at];
            let register = &mut registers[usize::from(named & 15)];
            match code {
                LOAD_WORD => *register = context[offset as usize / 4],
                AND => *register &= value,
                SHIFT_RIGHT => *register >>= value,
                SET => *register = value,
                JUMP_IF_DIFFERENT if *register != value => at += offset as usize,
                JUMP_IF_ANY_BIT if *register & value != 0 => at += offset as usize,
                EXIT => return registers[0] == 1,
                _ => {}
            }
            at += 1;
        }
    }

    #[test]
    fn only_what_a_rule_names_is_allowed() {
        let mut rules = super::super::devices::defaults();
        rules.push(Rule { kind: 'b', major: Some(8), minor: Some(1), access: "r".into() });
        assert!(allows(&rules, 2, 6, 1, 3));
        assert!(allows(&rules, 2, 6, 136, 77));
        assert!(allows(&rules, 1, 1, 9, 9));
        assert!(allows(&rules, 1, 2, 8, 1));
        assert!(!allows(&rules, 1, 6, 8, 1));
        assert!(!allows(&rules, 1, 2, 1, 3));
        assert!(allows(&rules, 2, 6, 10, 200));
        assert!(!allows(&rules, 2, 2, 10, 229));
    }
}
