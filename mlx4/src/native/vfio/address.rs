//! The name of a PCI function.

use core::fmt;
use core::str::FromStr;

use uverbs::Error;

/// A PCI function, as `lspci` names it: `0000:03:00.0` or `03:00.0`, in either letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |digits: &str, max| {
            let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|&number| plain && number <= max)
        };
        let parse = || {
            let (rest, function) = text.rsplit_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            Some(Self {
                domain: number(domain, u32::MAX)?,
                bus: number(bus, 0xff)?,
                device: number(device, 0x1f)?,
                function: number(function, 7)?,
            })
        };
        parse().ok_or(Error::Invalid("a PCI address looks like 0000:03:00.0 or 03:00.0"))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::*;

    #[test]
    fn every_spelling_gives_the_name_in_sysfs() {
        for text in ["0000:af:0a.1", "af:0a.1", "AF:0A.1", "0:af:a.1"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:af:0a.1");
        }
        assert_eq!("10000:01:00.0".parse::<PciAddress>().unwrap().to_string(), "10000:01:00.0");
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "03:00", "00.0", "100:00.0", "03:20.0", "03:00.8", "+3:00.0", "0:0:3:0.0"]
        {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
