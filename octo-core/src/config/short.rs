//! Compose's short forms of ports, mounts and devices.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};

use super::brief;
use crate::{Error, Result};

pub(super) fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let number = |text: &str| text.parse::<u16>().ok().filter(|_| !text.starts_with('+'));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
}

/// The text before `/PROTOCOL`, and the protocol.
pub(super) fn protocol(text: &str) -> Option<(&str, &'static str)> {
    let (rest, word) = text.split_once('/').unwrap_or((text, ""));
    let word = if word.is_empty() { "tcp" } else { word };
    Some((rest, ["tcp", "udp", "sctp"].into_iter().find(|known| known.eq_ignore_ascii_case(word))?))
}

/// `[[ADDRESS:]PUBLISHED:]TARGET[/PROTOCOL]`, as one entry for each container port.
pub(super) fn ports(text: &str) -> Result<Vec<Json>> {
    let wrong = |why: &str| {
        Error::config(format!("`{}` is not a port: {why}", brief(text)))
            .with_hint("write 80, 8080:80, 127.0.0.1:8080:80 or 5353:53/udp")
    };
    let (rest, protocol) = protocol(text).ok_or_else(|| wrong("the protocol is tcp, udp or sctp"))?;
    let mut fields = rest.rsplitn(3, ':');
    let mut next = || fields.next().unwrap_or_default();
    let (target, published, address) = (next(), next(), next().trim_matches(['[', ']']));
    let range = |text| port_range(text).ok_or_else(|| wrong("a port is a number from 1 to 65535"));
    let targets = range(target).and_then(|targets| if *targets.start() == 0 { range("") } else { Ok(targets) })?;
    let hosts = (!published.is_empty()).then(|| range(published)).transpose()?;
    if !address.is_empty() && address.parse::<IpAddr>().is_err() {
        return Err(wrong("what stands before the ports must be an IP address"));
    }
    if targets.len() > 1 && hosts.as_ref().is_some_and(|hosts| hosts.len() != targets.len()) {
        return Err(wrong("the two ranges differ in length"));
    }
    let entry = |target: u16| {
        let mut port = json!({"mode": "ingress", "target": target, "protocol": protocol});
        match &hosts {
            Some(hosts) if hosts.len() > targets.len() => port["published"] = published.into(),
            Some(hosts) => port["published"] = (hosts.start() + (target - targets.start())).to_string().into(),
            None => {}
        }
        if !address.is_empty() {
            port["host_ip"] = address.into();
        }
        port
    };
    Ok(targets.clone().map(entry).collect())
}

/// `[SOURCE:]TARGET[:OPTIONS]`, and what is wrong with an option that was passed over.
pub(super) fn mount(text: &str) -> Result<(Json, Option<Error>)> {
    let wrong = |why: String| {
        Error::config(format!("`{}` is not a mount: {why}", brief(text)))
            .with_hint("write VOLUME:/path or ./folder:/path, perhaps with :ro")
    };
    let (source, target, options) = match *text.splitn(4, ':').collect::<Vec<_>>() {
        [target] if !target.is_empty() => return Ok((json!({"type": "volume", "target": target, "volume": {}}), None)),
        [drive, path, ..] if drive.len() == 1 && path.starts_with('\\') => {
            return Err(wrong("it begins with a drive of Windows".into()));
        }
        [source, target] => (source, target, ""),
        [source, target, options] => (source, target, options),
        _ => return Err(wrong("it has one to three parts".into())),
    };
    if source.is_empty() || target.is_empty() {
        return Err(wrong("a part of it is empty".into()));
    }
    let kind = if source.starts_with(['.', '/', '~']) { "bind" } else { "volume" };
    let mut mount = json!({"type": kind, "source": source, "target": target, kind: {}});
    let mut unknown = None;
    for option in options.split(',') {
        match option {
            "ro" | "rw" => mount["read_only"] = (option == "ro").into(),
            "nocopy" => mount["volume"]["nocopy"] = true.into(),
            "z" | "Z" => mount["bind"]["selinux"] = option.into(),
            "shared" | "rshared" | "slave" | "rslave" | "private" | "rprivate" => {
                mount["bind"]["propagation"] = option.into()
            }
            // These tune Docker Desktop's old file sharing, and Compose ignores them too.
            "" | "cached" | "delegated" | "consistent" => {}
            other => unknown = Some(other),
        }
    }
    let hint = "the options are ro, rw, nocopy, z, Z and the modes of propagation, such as rshared";
    Ok((
        mount,
        unknown.map(|option| Error::config(format!("a mount has no option `{}`", brief(option))).with_hint(hint)),
    ))
}

/// `SOURCE[:TARGET[:PERMISSIONS]]`
pub(super) fn device(text: &str) -> Result<Json> {
    match *text.splitn(4, ':').collect::<Vec<_>>() {
        [source] => Ok(json!({"source": source, "target": source, "permissions": "rwm"})),
        [source, target] => Ok(json!({"source": source, "target": target, "permissions": "rwm"})),
        [source, target, permissions] => Ok(json!({"source": source, "target": target, "permissions": permissions})),
        _ => Err(Error::config(format!("`{}` is not a device", brief(text))).with_hint("write /dev/a:/dev/b:rw")),
    }
}

/// Permission bits. As in Compose they are octal, except for an unquoted number that doesn't begin with 0.
pub(super) fn mode(text: &str, unquoted: bool) -> Result<u32> {
    let radix = if unquoted && !text.starts_with('0') { 10 } else { 8 };
    let bits = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), radix).ok().filter(|bits| *bits <= 0o7777);
    bits.ok_or_else(|| Error::config(format!("`{}` is not a file mode", brief(text))).with_hint("write it as 0440"))
}
