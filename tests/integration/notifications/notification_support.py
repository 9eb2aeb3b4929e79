"""Helpers of the notification tests."""

from asyncpg_resilient import Gap


class DeliveryLog(list):
    """The payloads and gaps that one subscriber received, in order."""

    async def listen(self, db, channel="orders", **options):
        self.subscription = await db.listen(channel, self.record, on_gap=self.record, **options)
        return self

    def record(self, item):
        self.append(item if isinstance(item, Gap) else item.payload)

    async def read_stream(self, stream):
        async for item in stream:
            self.record(item)

    @property
    def summary(self):
        """The items, with each `Gap` replaced by its reason."""
        return [item.reason if isinstance(item, Gap) else item for item in self]

    def count_missed(self):
        """Assert that the numbers ascend, with a `Gap` at each loss. Return the number lost."""
        expected, follows_gap, missed_count = 0, False, 0
        for item in self:
            if isinstance(item, Gap):
                follows_gap = True
                continue
            number = int(item)
            assert number >= expected, f"{number} is out of order"
            assert follows_gap or number == expected, f"no Gap between {expected - 1} and {number}"
            missed_count += number - expected
            expected, follows_gap = number + 1, False
        return missed_count


async def send_numbers(conn, channel, count, start=0, width=1):
    """Send `count` consecutive numbers in one transaction, padded with zeros to `width`."""
    await conn.execute(
        "SELECT pg_notify($1, lpad(n::text, greatest($4, length(n::text)), '0')) "
        "FROM generate_series($3::int, $3 + $2 - 1) n",
        *(channel, count, start, width),
    )


async def flush_notifications(db):
    """Return when `db` has received all notifications that were committed so far."""
    async with db.subscribe("flush") as stream:
        await db.notify("flush")
        await anext(stream)
