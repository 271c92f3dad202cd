//! The derives that every event payload has.

macro_rules! payloads {
    ($($item:item)*) => { $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)* };
}
pub(crate) use payloads;
