//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let files =
        ["admin", "approval", "audit", "enforcer", "node", "peer"].map(|name| format!("pawlgate/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["proto"])?;
    let encoded = descriptors.encode_to_vec();
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), &encoded)?;
    tonic_prost_build::configure().bytes(".").btree_map(".pawlgate.v1.Decision").compile_fds(descriptors)?;
    let mut json = pbjson_build::Builder::new();
    json.register_descriptors(&encoded)?
        .btree_map([".pawlgate.v1.Decision"])
        .preserve_proto_field_names()
        .emit_fields()
        .build(&[".pawlgate"])?;
    Ok(())
}
