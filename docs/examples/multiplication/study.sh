# The multiplication study of docs/results.md: puzzles, one warm start, every arm, and the figure.
#
#     git apply docs/examples/{maxrl,pass-at-k}.diff
#     bash docs/examples/multiplication/study.sh FOLDER
#
# The warm start matters: one trial with twice as long a one lost only half of its multiplication.
set -e
folder=${1:?Name a folder for the runs.} examples=docs/examples

python $examples/multiplication/puzzles.py "$folder"
python $examples/small_model.py "$folder/demos.jsonl" "$folder/random"
python $examples/sft.py "$folder/demos.jsonl" --recipe $examples/small.toml \
  --model "$folder/random" --out "$folder/warm" \
  --steps 200 --prompts-per-step 32 --lr 2e-3 --warmup-steps 20 --decay-steps 50

bash $examples/multiplication/arms.sh "$folder/arms" 100 48 --recipe $examples/small.toml \
  --data "$folder/problems.jsonl" --model "$folder/warm"

python eval.py --compare "$folder"/arms/*
python -m benchmarks.curves "$folder/multiplication.png" "$folder"/arms/* --x episodes \
  --y kind={add%2Fsub,needs-mult}/correct kind=needs-mult/pass@8
