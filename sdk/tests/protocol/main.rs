//! Tests the SDK against a mock server that each test scripts, for event orders that a real server
//! produces only nondeterministically.

mod algorithm;
mod client;
mod mock_server;
mod worker;
