//! Passing descriptors between processes, and secrets to know each other by.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::Duration;

/// Linux passes at most 253 in one message.
pub const MOST_DESCRIPTORS: usize = 128;
const CONTROL_WORDS: usize = 2 + MOST_DESCRIPTORS / 2;

pub type Secret = [u8; 16];

pub fn secret() -> io::Result<Secret> {
    let mut secret = Secret::default();
    // SAFETY: the buffer has that many bytes. The oldest glibc that we run on has no wrapper.
    let written = unsafe { libc::syscall(libc::SYS_getrandom, secret.as_mut_ptr(), secret.len(), 0) };
    if written == secret.len() as i64 { Ok(secret) } else { Err(io::Error::last_os_error()) }
}

/// A name with no file, which every process that shares our network namespace can reach.
pub fn address(name: Secret) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpuslice-{:032x}", u128::from_le_bytes(name)))
}

/// Never waits: a listener that has too many callers gives an error. The path may be longer than an address.
pub fn connect_at_once(path: &Path) -> io::Result<UnixStream> {
    let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
    let name = format!("/proc/self/fd/{}", file.as_raw_fd());
    address.sun_path.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: the new descriptor has no other owner, and the address outlives the call.
    unsafe {
        let made =
            libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC, 0);
        let socket =
            (made >= 0).then(|| UnixStream::from_raw_fd(made)).ok_or_else(io::Error::last_os_error)?;
        let code = libc::connect(made, (&raw const address).cast(), size_of_val(&address) as _);
        if code == 0 { Ok(socket) } else { Err(io::Error::last_os_error()) }
    }
}

fn header(data: &mut libc::iovec, control: &mut [u64; CONTROL_WORDS]) -> libc::msghdr {
    // SAFETY: zeros are a valid header.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (data, 1);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control));
    header
}

/// Never waits: a peer that does not read gets nothing.
pub fn send(socket: &UnixStream, message: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
    let mut data = libc::iovec { iov_base: message.as_ptr().cast_mut().cast(), iov_len: message.len() };
    let (mut control, count) = ([0; CONTROL_WORDS], descriptors.len().min(MOST_DESCRIPTORS));
    let (mut header, bytes) = (header(&mut data, &mut control), (count * size_of::<RawFd>()) as u32);
    // SAFETY: the control buffer has room for the most descriptors, and all buffers outlive the call.
    let sent = unsafe {
        let rights = libc::CMSG_FIRSTHDR(&header);
        (*rights).cmsg_len = libc::CMSG_LEN(bytes) as usize;
        ((*rights).cmsg_level, (*rights).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        for (at, descriptor) in descriptors.iter().take(count).enumerate() {
            libc::CMSG_DATA(rights).cast::<RawFd>().add(at).write(descriptor.as_raw_fd());
        }
        header.msg_controllen = if count == 0 { 0 } else { libc::CMSG_SPACE(bytes) as usize };
        libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
    };
    if sent == message.len() as isize { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Reads a message of exactly this size, which has come, and the descriptors that came with it.
pub fn receive(socket: &UnixStream, message: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
    let mut data = libc::iovec { iov_base: message.as_mut_ptr().cast(), iov_len: message.len() };
    let mut control = [0; CONTROL_WORDS];
    let mut header = header(&mut data, &mut control);
    // SAFETY: the buffers outlive the call, and the kernel has opened the descriptors that it lists for us.
    unsafe {
        let read =
            libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT);
        if read < 0 {
            return Err(io::Error::last_os_error());
        }
        let rights =
            libc::CMSG_FIRSTHDR(&header).as_ref().filter(|first| first.cmsg_type == libc::SCM_RIGHTS);
        let descriptors = rights.map_or_else(Vec::new, |rights| {
            let count = (rights.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
            let first = libc::CMSG_DATA(rights).cast::<RawFd>();
            (0..count).map(|at| OwnedFd::from_raw_fd(first.add(at).read())).collect()
        });
        if read == message.len() as isize { Ok(descriptors) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

/// Waits for any of these to have something to read, or to be closed. Gives the events of each.
pub fn watch(descriptors: impl Iterator<Item = RawFd>, limit: Option<Duration>) -> Vec<i16> {
    let events = libc::POLLIN | libc::POLLRDHUP;
    let mut watched: Vec<_> = descriptors.map(|fd| libc::pollfd { fd, events, revents: 0 }).collect();
    let millis = limit.map_or(-1, |limit| i32::try_from(limit.as_millis()).unwrap_or(i32::MAX));
    // SAFETY: the list has that many entries.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, millis) };
    watched.into_iter().map(|entry| entry.revents).collect()
}

pub fn has_hung_up(socket: &UnixStream) -> bool {
    watch([socket.as_raw_fd()].into_iter(), Some(Duration::ZERO))
        .iter()
        .any(|events| events & !libc::POLLIN != 0)
}
