//! A purchase that is sent again under one `Idempotency-Key`.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::LOCKED_AND_BATCHED;
use crate::support::sale::{Answer, Shops, send};

async fn post(shops: &Shops, path: &str, key: &str, body: Value) -> Answer {
    send(shops.request(0, Method::POST, path).header("Idempotency-Key", key).json(&body)).await
}

#[tokio::test]
async fn every_try_gets_the_one_receipt_even_at_once_or_when_sold_out() {
    for args in LOCKED_AND_BATCHED {
        let shops = Shops::start(1, &[args, &["--work", "100ms"]].concat()).await;
        shops.restock(7, 3).await;
        let ada = json!({ "buyer": "Ada", "products": [7] });
        for (order, path) in [(1, "/products/7/buy"), (2, "/checkout"), (3, "/products/7/buy")] {
            let key = order.to_string();
            let attempt = || post(&shops, path, &key, ada.clone());
            let mut answers = join_all((0..4).map(|_| attempt())).await;
            answers.push(attempt().await);
            assert_eq!(answers[0].number("order"), order);
            assert!(answers.iter().all(|it| (it.status, &it.text) == (201, &answers[0].text)));
        }
        assert_eq!(shops.tally(0, 7).await, (0, 3));
    }
}

#[tokio::test]
async fn a_key_that_is_empty_or_belongs_to_another_order_is_refused() {
    let shops = Shops::start(1, &[]).await;
    shops.restock(7, 5).await;
    shops.restock(8, 5).await;
    let buy = async |product: u64, key, buyer: &str| {
        post(&shops, &format!("/products/{product}/buy"), key, json!({ "buyer": buyer })).await
    };
    assert_eq!(buy(7, "k", "Ada").await.status, 201);
    for answer in [buy(7, "k", "Bo").await, buy(8, "k", "Ada").await, buy(7, "", "Ada").await] {
        assert!(answer.status == 422 && answer.text.contains("Idempotency-Key"), "{answer:?}");
    }
    assert_eq!((shops.tally(0, 7).await, shops.tally(0, 8).await), ((4, 1), (5, 0)));
}
