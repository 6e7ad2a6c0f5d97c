# For a cluster that has Ray but not the loader's dependencies:
#   ray job submit --working-dir . --runtime-env jobs/runtime-env.yaml -- python -m jobs.convert ...
# A conversion needs no torch. Add it here for the other jobs.
pip:
  - backports.zstd>=1.0; python_version < "3.14"
  - botocore>=1.36
  - google-auth[requests]>=2.30
  - google-cloud-storage>=3.0
  - lazy-loader>=0.4
  - numba>=0.61
  - numpy>=2.0
  - psutil>=5.9
  - pyarrow>=21
  - s3transfer>=0.11.2
  - tqdm>=4.66
  - urllib3>=2.0
  - zlib-ng>=0.5
