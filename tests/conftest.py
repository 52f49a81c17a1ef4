import os

# Tests run two at a time, reach no hub, and probe no cloud metadata address.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    RAY_USAGE_STATS_ENABLED="0",
    SPARK_LOCAL_IP="127.0.0.1",
    TOKENIZERS_PARALLELISM="false",
)
