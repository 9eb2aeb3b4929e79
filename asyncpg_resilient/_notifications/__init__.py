"""Plain notifications. `hub.NotificationHub` is the entry point.

`Listener` owns the LISTEN session, and keeps it on the channels of `ChannelRegistry`. It passes
each socket read to `Dispatcher`, which puts it into the `NotificationBuffer` of each subscriber.
`DeliveryScheduler` then wakes the buffer's reader: a `Subscription` or a `Stream`.
"""
