//! What the tests of every part share.

use mightyetl_test_servers::{Flavour, MySql, MySqlDatabase};

/// Runs a test on an empty database of each shared server. A failure's output ends with the server that it was on.
pub async fn on_both(test: impl AsyncFn(MySqlDatabase)) {
    for flavour in Flavour::ALL {
        println!("on {flavour:?}");
        test(MySql::shared(flavour).database()).await;
    }
}
