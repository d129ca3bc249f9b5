//! Makes a seccomp filter shorter. The kernel compiles it anew for each process, which is much of a probe's cost.
//!
//! libseccomp tests for each call by itself. Here every run of comparisons is replaced with a search through the
//! ranges of values that end at the same place.

use std::collections::BTreeMap;

pub const RETURN: u16 = 0x06;
const JUMP_CLASS: u16 = 0x05;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
pub const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;

/// One of classic BPF. `yes` and `no` count the instructions to skip.
#[derive(Clone, Copy, PartialEq)]
pub struct Instruction {
    pub code: u16,
    pub yes: u8,
    pub no: u8,
    pub value: u32,
}

impl Instruction {
    pub fn from_bytes([a, b, yes, no, value @ ..]: [u8; 8]) -> Self {
        Self { code: u16::from_ne_bytes([a, b]), yes, no, value: u32::from_ne_bytes(value) }
    }

    pub fn bytes(self) -> Vec<u8> {
        [&self.code.to_ne_bytes()[..], &[self.yes, self.no], &self.value.to_ne_bytes()].concat()
    }
}

/// The first value of each range, with the instruction at which the comparisons leave those values.
type Ranges = Vec<(u32, usize)>;

/// Follows the comparisons that begin at `start`. `None` for a jump of another kind, or past the end.
fn ranges(program: &[Instruction], start: usize) -> Option<Ranges> {
    let mut found = Vec::new();
    let mut open = vec![(start, 0, 1_u64 << 32)];
    while let Some((at, low, end)) = open.pop() {
        let here = *program.get(at)?;
        let value = u64::from(here.value);
        let (from, to) = match here.code {
            IF_EQUAL => (value, value + 1),
            IF_ABOVE => (value + 1, u64::MAX),
            IF_AT_LEAST => (value, u64::MAX),
            JUMP => {
                open.push((at + 1 + here.value as usize, low, end));
                continue;
            }
            code if code & 7 == JUMP_CLASS => return None,
            code => {
                let same = if code == RETURN { program.iter().rposition(|other| *other == here)? } else { at };
                found.push((low as u32, same));
                continue;
            }
        };
        let from = from.clamp(low, end);
        let to = to.clamp(low, end);
        let parts = [(here.no, low, from), (here.yes, from, to), (here.no, to, end)].into_iter();
        open.extend(
            parts.filter(|(_, low, end)| low < end).map(|(skip, low, end)| (at + 1 + usize::from(skip), low, end)),
        );
    }
    found.sort_unstable();
    found.dedup_by_key(|(_, at)| *at);
    Some(found)
}

/// The new program, written from its end, since jumps go only forward. A place is a count from that end.
#[derive(Default)]
struct Backwards {
    written: Vec<Instruction>,
    /// For an instruction of the old program, its place or that of the latest jump to it.
    places: BTreeMap<usize, usize>,
}

impl Backwards {
    fn write(&mut self, instruction: Instruction) -> usize {
        self.written.push(instruction);
        self.written.len()
    }

    /// A place that leads to `place`, and that the next instruction reaches by skipping at most `reach`.
    fn within(&mut self, reach: usize, place: usize) -> usize {
        let skip = self.written.len() - place;
        if skip <= reach {
            return place;
        }
        let nearer = self.write(Instruction { code: JUMP, yes: 0, no: 0, value: skip as u32 });
        self.places.values_mut().filter(|known| **known == place).for_each(|known| *known = nearer);
        nearer
    }

    fn search(&mut self, ranges: &[(u32, usize)]) -> usize {
        if let [(_, only)] = ranges {
            return self.places[only];
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let yes = self.search(upper);
        let no = self.search(lower);
        // A jump that is written for `no` puts `yes` one further away.
        let yes = self.within(254, yes);
        let no = self.within(255, no);
        let [yes, no] = [yes, no].map(|place| (self.written.len() - place) as u8);
        self.write(Instruction { code: IF_AT_LEAST, yes, no, value: upper[0].0 })
    }
}

/// A program with the same verdicts, if a shorter one is found. `program` must begin with a load.
pub fn shrink(program: &[Instruction]) -> Option<Vec<Instruction>> {
    let mut steps = BTreeMap::new();
    let mut open = vec![0];
    while let Some(at) = open.pop() {
        if let std::collections::btree_map::Entry::Vacant(step) = steps.entry(at) {
            let after = if program.get(at)?.code == RETURN { Vec::new() } else { ranges(program, at + 1)? };
            open.extend(step.insert(after).iter().map(|(_, next)| *next));
        }
    }
    let mut new = Backwards::default();
    for (at, after) in steps.into_iter().rev() {
        if !after.is_empty() {
            let next = new.search(&after);
            new.within(0, next);
        }
        let place = new.write(program[at]);
        new.places.insert(at, place);
    }
    new.written.reverse();
    Some(new.written).filter(|new| new.len() < program.len())
}

#[cfg(test)]
mod tests {
    use super::super::seccomp::{Condition, Profile, Rule};
    use super::super::seccomp_default;
    use super::*;

    /// `call` is the kernel's struct seccomp_data: the number, the architecture, the address and the arguments.
    fn verdict(program: &[Instruction], call: &[u32; 16]) -> u32 {
        let mut held = 0;
        let mut at = 0;
        loop {
            let Instruction { code, yes, no, value } = program[at];
            let skip = |met| usize::from(if met { yes } else { no });
            match code {
                0x20 => held = call[value as usize / 4],
                0x54 => held &= value,
                JUMP => at += value as usize,
                IF_EQUAL => at += skip(held == value),
                IF_ABOVE => at += skip(held > value),
                IF_AT_LEAST => at += skip(held >= value),
                RETURN => return value,
                _ => panic!("instruction {code:#x}"),
            }
            at += 1;
        }
    }

    /// The default profile's calls, in runs with random verdicts and conditions.
    fn random_profile(random: &mut fastrand::Rng) -> Profile {
        let mut profile = seccomp_default::profile(0);
        let names: Vec<_> = profile.syscalls.take().unwrap().into_iter().take(5).flat_map(|rule| rule.names).collect();
        let mut names = names.into_iter().filter(|name| !name.starts_with("s") && !name.starts_with("msg")).peekable();
        while names.peek().is_some() {
            let op =
                ["SCMP_CMP_EQ", "SCMP_CMP_NE", "SCMP_CMP_LT", "SCMP_CMP_GE", "SCMP_CMP_MASKED_EQ"][random.usize(..5)];
            let condition = Condition { index: random.u32(..6), value: random.u64(..4), value_two: 0, op: op.into() };
            let args = (random.u8(..4) == 0).then(|| vec![condition]);
            let count = if args.is_some() { 1 } else { random.usize(1..40) };
            let action = ["SCMP_ACT_ALLOW", "SCMP_ACT_ALLOW", "SCMP_ACT_LOG"][random.usize(..3)].into();
            let rule = Rule { names: names.by_ref().take(count).collect(), action, errno_ret: None, args };
            profile.syscalls.get_or_insert_default().push(rule);
        }
        profile
    }

    #[test]
    fn a_shrunk_filter_gives_every_call_the_same_verdict() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut profiles = vec![seccomp_default::profile(0), seccomp_default::profile(u64::MAX)];
        profiles.extend((0..8).map(|_| random_profile(&mut random)));
        for profile in profiles {
            let long = profile.filter().unwrap();
            let short = shrink(&long).unwrap();
            let compared = long.iter().filter(|it| it.code & 7 == JUMP_CLASS).map(|it| it.value);
            let near = compared.flat_map(|value| [value.wrapping_sub(1), value, value.wrapping_add(1)]);
            let values = Vec::from_iter(near.collect::<std::collections::BTreeSet<_>>());
            // x86-64, x86, arm64, arm, and none.
            for architecture in [0xc000_003e, 0x4000_0003, 0xc000_00b7, 0x4000_0028, 0] {
                for (number, round) in values.iter().flat_map(|number| (0..12).map(move |round| (*number, round))) {
                    let few = if round < 8 { 4 } else { values.len() };
                    let mut call = [(); 16].map(|()| if random.bool() { 0 } else { values[random.usize(..few)] });
                    (call[0], call[1]) = (number, architecture);
                    assert_eq!(verdict(&short, &call), verdict(&long, &call), "{call:x?}");
                }
            }
        }
    }

    #[test]
    fn the_default_filter_loses_more_than_half() {
        let long = seccomp_default::profile(0).filter().unwrap();
        let short = shrink(&long).unwrap();
        assert!(short.len() * 2 < long.len(), "{} of {}", short.len(), long.len());
    }
}
