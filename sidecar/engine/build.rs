//! Generates the Open Inference Protocol's server. protox parses it, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["inference.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .extern_path(".inference.Call", "crate::grpc::request::Encoded")
        .compile_fds(files)?;
    Ok(())
}
