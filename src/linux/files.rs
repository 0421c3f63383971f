//! Reads sysfs and procfs with no heap.

use core::fmt;
use core::iter;
use core::mem::MaybeUninit;
use core::str::{self, FromStr};

use heapless::String;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, CWD, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{self, Errno};

/// Room for a path, a file name or an attribute. A device's name has at most 63 bytes.
pub(super) type Text = String<128>;

pub(super) fn path(parts: fmt::Arguments<'_>) -> io::Result<Text> {
    heapless::format!("{parts}").map_err(|_| Errno::NAMETOOLONG)
}

pub(super) fn open_at(directory: impl AsFd, path: &str) -> io::Result<OwnedFd> {
    fs::openat(directory, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

pub(super) fn open(path: &str) -> io::Result<OwnedFd> {
    open_at(CWD, path)
}

/// The value of a sysfs attribute.
pub(super) fn attribute<T: FromStr>(directory: impl AsFd, path: &str) -> io::Result<T> {
    let mut bytes = [0; 128];
    let len = io::read(open_at(directory, path)?, &mut bytes)?;
    let text = bytes.get(..len).and_then(|bytes| str::from_utf8(bytes).ok());
    text.and_then(|text| text.trim_end_matches('\n').parse().ok()).ok_or(Errno::ILSEQ)
}

/// The number in each entry of `directory` that is named by `prefix`, a number and `suffix`. A
/// directory that does not exist has none.
pub(super) fn numbered_entries(
    directory: &str,
    prefix: &'static str,
    suffix: &'static str,
) -> io::Result<impl Iterator<Item = io::Result<u32>> + use<>> {
    let mut directory = match open(directory) {
        Err(Errno::NOENT) => None,
        other => Some(other?),
    };
    let mut position = 0;
    let names = iter::from_fn(move || {
        let name = next_name(directory.as_ref()?, &mut position).transpose()?;
        if name.is_err() {
            directory = None;
        }
        Some(name)
    });
    let number = move |name: Text| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    Ok(names.filter_map(move |name| name.map(number).transpose()))
}

/// `RawDir` borrows its buffer, so an iterator cannot own both: each step seeks instead.
fn next_name(directory: &OwnedFd, position: &mut u64) -> io::Result<Option<Text>> {
    fs::seek(directory, SeekFrom::Start(*position))?;
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(directory, &mut buffer);
    let Some(entry) = entries.next().transpose()? else { return Ok(None) };
    *position = entry.next_entry_cookie();
    let name = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
    Ok(Some(name.unwrap_or_default()))
}

/// Shows `visit` the start of each line of a file, until it returns something.
pub(super) fn find_in_lines<T>(
    path: &str,
    mut visit: impl FnMut(&str) -> Option<T>,
) -> io::Result<Option<T>> {
    let file = open(path)?;
    let (mut chunk, mut line) = ([0; 4096], Text::new());
    loop {
        let len = io::retry_on_intr(|| io::read(&file, &mut chunk))?;
        if len == 0 {
            return Ok(None);
        }
        for &byte in chunk.iter().take(len) {
            if byte != b'\n' {
                let _cut_short = line.push(byte.into());
            } else if let Some(found) = visit(&line) {
                return Ok(Some(found));
            } else {
                line.clear();
            }
        }
    }
}
