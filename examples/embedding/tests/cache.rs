//! A test with a Redis of its own. It needs `redis-server` and `redis-cli`.

mod fixture;

#[tokio::test]
async fn the_cache_begins_empty() -> octo_core::Result<()> {
    let (_redis, url) = fixture::redis().await?;
    let size = std::process::Command::new("redis-cli").args(["-u", &url, "dbsize"]).output().unwrap();
    assert_eq!(size.stdout, b"0\n");
    Ok(())
}
