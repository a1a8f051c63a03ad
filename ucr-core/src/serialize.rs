//! serde support for addresses and keys: text in formats that people read, bytes in the others.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Address, Key};

macro_rules! as_text_or_bytes {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serializer.collect_seq(self.to_bytes())
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse()
                } else {
                    Self::from_bytes(&Vec::deserialize(deserializer)?)
                }
                .map_err(D::Error::custom)
            }
        }
    )*};
}

as_text_or_bytes!(Address, Key);
