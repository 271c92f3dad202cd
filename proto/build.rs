use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use protox::prost_reflect::prost_types::FileDescriptorSet;

/// Implements `UnaryRequest` for the request of each unary RPC.
fn generate_unary_impls(descriptors: &FileDescriptorSet) -> String {
    let services = descriptors.file.iter().flat_map(|file| &file.service);
    let methods = services.flat_map(|service| &service.method);
    let impls = methods.filter(|method| !method.client_streaming() && !method.server_streaming());
    let impls = impls.map(|method| {
        let [request, response] =
            [method.input_type(), method.output_type()].map(|name| name.replace(".runlog.v1.", ""));
        format!(
            "impl crate::UnaryRequest for {request} {{
                const PATH: &str = \"/runlog.v1.Engine/{}\";
                type Response = {response};
            }}",
            method.name()
        )
    });
    Vec::from_iter(impls).join("\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=runlog");
    let descriptors = protox::compile(["runlog/v1/engine.proto"], ["."])?;
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(output_directory.join("descriptors.bin"), descriptors.encode_to_vec())?;
    fs::write(output_directory.join("unary_requests.rs"), generate_unary_impls(&descriptors))?;
    let has_stubs = cfg!(feature = "grpc");
    tonic_prost_build::configure()
        .btree_map(".")
        .build_client(has_stubs)
        .build_server(has_stubs)
        .compile_fds(descriptors)?;
    Ok(())
}
