//! An MCP server over stdio, for tests.

use runlog_tests::mocks::mcp::serve_stdio;
fn main() -> std::io::Result<()> {
    serve_stdio()
}
