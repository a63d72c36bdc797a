// One row for each item of an order that was not cancelled.
if row.status == "cancelled" {
    skip();
}
for item in row.items {
    emit(#{ order_id: row.id, sku: item.sku, total: item.count * item.price });
}
