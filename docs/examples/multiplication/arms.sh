# Every arm of study.sh, on 64 episodes a step. It needs maxrl.diff and pass-at-k.diff.
#
#     bash docs/examples/multiplication/arms.sh FOLDER STEPS RESAMPLED_STEPS FLAG...
#
# A step that resamples takes more episodes, so that arm gets fewer steps. Run it again to resume.
#
# On an H100, which we have not tried, this runs the arms with Qwen2.5-3B on the real puzzles. We
# estimate 40 minutes and 40 GiB of disk for each of its 18 runs, so 720 GiB in all. To start from a
# supervised model, add --model.
#
#     SEEDS="0 1 2" bash docs/examples/multiplication/arms.sh runs/arms 300 144 \
#       --recipe countdown --save-every 0
set -e
folder=$1 steps=$2 resampled_steps=$3 flags=("${@:4}")

arm() {
  python nano_grpo.py "${flags[@]}" --task docs/examples/multiplication/task.py \
    --steps "$steps" --holdout 200 --eval-every $((steps / 4)) --eval-samples 8 --eval-by kind \
    --seed "$seed" --out "$folder/$1-seed-$seed" --resume "${@:2}"
}

for seed in ${SEEDS:-0 1 2 3 4}; do
  arm 1-groups-of-4 --prompts-per-step 16 --group-size 4
  arm 2-groups-of-16 --prompts-per-step 4 --group-size 16
  arm 3-resample --prompts-per-step 16 --group-size 4 --tied resample \
    --steps "$resampled_steps" --eval-every $((resampled_steps / 4))
  arm 4-maxrl --prompts-per-step 4 --group-size 16 --maxrl
  arm 5-pass-at-4 --prompts-per-step 4 --group-size 16 --pass-k 4
  arm 6-cue --prompts-per-step 16 --group-size 4 --task-args cue=true
done
