//! A second process for a case. The two take turns, sending each other lines of numbers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::runner::command;

pub struct Peer {
    pub child: Child,
    replies: BufReader<ChildStdout>,
}

fn read(from: &mut impl BufRead) -> Vec<u64> {
    let mut line = String::new();
    assert!(from.read_line(&mut line).is_ok_and(|length| length > 0), "the other process has gone");
    line.split_whitespace().map(|number| number.parse().expect("a number")).collect()
}

fn write(to: &mut impl Write, numbers: &[u64]) {
    let words: Vec<_> = numbers.iter().map(u64::to_string).collect();
    writeln!(to, "{}", words.join(" ")).expect("the other process listens");
}

impl Peer {
    pub fn start(name: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = command(name);
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("the peer starts");
        let replies = BufReader::new(child.stdout.take().expect("its output is piped"));
        Self { child, replies }
    }

    /// Gives the peer its turn, and waits for its reply.
    pub fn ask(&mut self, numbers: &[u64]) -> Vec<u64> {
        write(self.child.stdin.as_mut().expect("its input is piped"), numbers);
        read(&mut self.replies)
    }

    /// Waits for the peer to end, and fails if any of its own checks did.
    pub fn finish(mut self) {
        same!(self.child.wait().ok().and_then(|status| status.code()), Some(0));
    }
}

/// In the peer: waits for its turn.
pub fn listen() -> Vec<u64> {
    read(&mut std::io::stdin().lock())
}

/// In the peer: ends its turn.
pub fn reply(numbers: &[u64]) {
    write(&mut std::io::stdout(), numbers);
}
