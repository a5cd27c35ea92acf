fn main() {
    // `sqlx::migrate!` embeds the folder, and cannot tell Cargo of new files in it.
    println!("cargo:rerun-if-changed=migrations");
}
