import os

# Set before any test imports a library that reads them.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
