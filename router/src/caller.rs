//! Who sent a request.

/// Whoever gets one share of the server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenant(pub u64);

impl Tenant {
    /// Everyone who brings no key, and the server's own requests.
    pub const KEYLESS: Self = Self(0);
}

/// `http::access` puts one in each request's extensions. The default is a caller with no key.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub tenant: Tenant,
}
