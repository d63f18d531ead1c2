//! One connection to the engine, with its segment.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use prost::bytes::Bytes;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tonic::Status;

use crate::frame::{Frame, Kind};
use crate::layout::{Layout, LayoutError, Leaf};
use crate::messages::{Code, Failure, Held, Request, ShareId, json_frame};
use crate::socket;

/// A link whose segment has grown past this is not kept for another call.
const LARGE: u64 = 16 << 20;

pub struct Link {
    /// It is no stream, and serves only to wait on.
    socket: UnixStream,
    segment: File,
    buffer: Vec<u8>,
}

impl Link {
    pub fn connect(path: &Path) -> Result<Self, Status> {
        let socket =
            socket::connect(path).and_then(|link| UnixStream::from_std(link.into())).map_err(gone)?;
        Ok(Self { socket, segment: socket::memory_file()?, buffer: socket::buffer() })
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.segment.metadata().is_ok_and(|file| file.len() <= LARGE)
    }

    pub async fn find(&mut self, name: &str) -> Result<Held, Status> {
        let name = name.chars().take(100).collect();
        let answer = self.ask(&json_frame(Kind::Control, &Request::Find { name })).await?;
        serde_json::from_slice(answer.tail).map_err(|error| Status::internal(error.to_string()))
    }

    pub async fn call(
        &mut self,
        share: ShareId,
        inputs: Vec<(Leaf, Bytes)>,
    ) -> Result<Vec<(Leaf, Vec<u8>)>, Status> {
        let (leaves, contents): (Vec<Leaf>, Vec<_>) = inputs.into_iter().unzip();
        let masked = leaves.iter().any(|leaf| leaf.name.as_deref() == Some("attention_mask"));
        let layout = Layout { leaves, masked, ..Layout::default() };
        let offsets = layout.offsets()?;
        let end = offsets.last().copied().unwrap_or(0);
        if self.segment.metadata()?.len() < end {
            self.segment.set_len(end)?;
        }
        for (content, offset) in contents.iter().zip(offsets) {
            self.segment.write_all_at(content, offset)?;
        }
        let reply = self.ask(&Frame::new(Kind::Call, share, &layout.encode(&[])?).encode()).await?;
        let (mut layout, entry) =
            (Layout::parse(reply.tail)?.0, reply.entries.first().copied().unwrap_or_default());
        layout.fill(entry.rows, entry.length);
        let offsets = layout.offsets()?;
        let read = |(leaf, offset): (Leaf, u64)| {
            let mut content = vec![0; leaf.bytes()? as usize];
            self.segment.read_exact_at(&mut content, entry.size + offset)?;
            Ok((leaf, content))
        };
        layout.leaves.into_iter().zip(offsets).map(read).collect()
    }

    async fn ask(&mut self, message: &[u8]) -> Result<Frame<'_>, Status> {
        socket::send(&self.socket, message, Some(&self.segment)).map_err(gone)?;
        let received =
            self.socket.async_io(Interest::READABLE, || socket::receive(&self.socket, &mut self.buffer));
        let (length, _) = received.await.map_err(gone)?;
        let frame =
            Frame::parse(&self.buffer[..length]).map_err(|error| Status::internal(error.to_string()))?;
        match frame.kind {
            Kind::Control | Kind::Reply => Ok(frame),
            Kind::Failed => Err(serde_json::from_slice::<Failure>(frame.tail)
                .map_or_else(|error| Status::internal(error.to_string()), Status::from)),
            other => {
                Err(Status::internal(format!("a gRPC caller cannot take a frame of the kind {other:?}")))
            }
        }
    }
}

fn gone(error: io::Error) -> Status {
    Status::unavailable(format!("the engine is not running ({error})"))
}

impl From<LayoutError> for Status {
    fn from(error: LayoutError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Failure> for Status {
    /// The message travels in a header, of which clients accept 8 KiB. A traceback keeps both its ends.
    fn from(Failure { code, mut message, .. }: Failure) -> Self {
        const KEPT: usize = 1000;
        if message.len() > 2 * KEPT {
            let middle = message.floor_char_boundary(KEPT)..message.ceil_char_boundary(message.len() - KEPT);
            message.replace_range(middle, "\n...\n");
        }
        match code {
            Code::Invalid => Self::invalid_argument(message),
            Code::Unknown => Self::not_found(message),
            Code::Full => Self::resource_exhausted(message),
            Code::Model => Self::internal(message),
            Code::Unavailable => Self::unavailable(message),
        }
    }
}
