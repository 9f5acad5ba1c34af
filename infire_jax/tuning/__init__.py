"""`infire tune`: chooses each matmul's kernel and tiles by measurement. docs/tuning.md describes it."""
