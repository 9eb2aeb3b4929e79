-- Makes wrk send POST requests that create an order.
wrk.method = "POST"
wrk.body = '{"item": "tea"}'
wrk.headers["Content-Type"] = "application/json"
