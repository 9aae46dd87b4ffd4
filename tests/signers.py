"""For tests of stored samples, whose signers the test's own home does not know."""

from gpuwitness.evidence.record import open_record


def signer_of(path):
    with open_record(path) as record:
        return record.signer
