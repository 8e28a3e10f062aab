from tests.record.offline import record_offline as record_offline  # noqa # FORWARD
