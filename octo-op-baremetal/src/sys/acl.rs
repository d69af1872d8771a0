//! A folder's POSIX access list, which lets in one more user without letting in all.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

pub const PASS: u16 = 0o1;
pub const READ: u16 = 0o5;

const ATTRIBUTE: &str = "system.posix_acl_access";
const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP: u16 = 0x04;
/// The most that any entry but the owner's and others' gives.
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

/// Gives the user `uid` the `rights` too. The error is `Unsupported` on a file system without access lists.
pub fn grant(folder: &Path, uid: u32, rights: u16) -> io::Result<()> {
    let before = read(folder)?;
    let mut entries = before.clone();
    let group = entries.get(&(GROUP, NO_ID)).copied().unwrap_or(0);
    *entries.entry((USER, uid)).or_default() |= rights;
    *entries.entry((MASK, NO_ID)).or_insert(group) |= rights;
    if entries == before { Ok(()) } else { write(folder, entries) }
}

/// Takes back what [`grant`] has given.
pub fn revoke(folder: &Path, uid: u32) -> io::Result<()> {
    let mut entries = read(folder)?;
    if entries.remove(&(USER, uid)).is_some() { write(folder, entries) } else { Ok(()) }
}

fn write(folder: &Path, entries: BTreeMap<(u16, u32), u16>) -> io::Result<()> {
    let mut value = VERSION.to_le_bytes().to_vec();
    for ((tag, id), rights) in entries {
        value.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    Ok(setxattr(folder, ATTRIBUTE, &value, XattrFlags::empty())?)
}

/// The rights by tag and id, in the order that the kernel wants.
fn read(folder: &Path) -> io::Result<BTreeMap<(u16, u32), u16>> {
    let mut value = vec![0; 64 << 10];
    let length = match getxattr(folder, ATTRIBUTE, &mut value[..]) {
        Err(Errno::NODATA) => {
            let mode = folder.metadata()?.mode();
            let entry = |(tag, shift): (u16, u32)| ((tag, NO_ID), (mode >> shift & 0o7) as u16);
            return Ok([(OWNER, 6), (GROUP, 3), (OTHERS, 0)].map(entry).into());
        }
        length => length?,
    };
    let (entries, _) = value[size_of_val(&VERSION)..length].as_chunks::<8>();
    let entry = |&[t0, t1, r0, r1, id @ ..]: &[u8; 8]| {
        ((u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id)), u16::from_le_bytes([r0, r1]))
    };
    Ok(entries.iter().map(entry).collect())
}
