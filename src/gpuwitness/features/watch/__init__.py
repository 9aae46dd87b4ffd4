"""A watch: rounds of one probe over days, each beside a control, and an alarm with a stated error rate."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"watch": "cli:watch"},
    public={"watch": "api:watch"},
    records={"watch": Records("decide:WATCH", "page:sections")},
)
