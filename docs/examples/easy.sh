# Warm-start a small model on easy problems, then train it on a built-in task's own reward.
#
#     bash docs/examples/easy.sh TASK FOLDER FLAG...     # math, code or wordle; flags as --seed 1
#
# A small model earns 0 on the real problems, hence the easy ones. The warm start teaches only a
# reply's form, and is made once: a second run in the same FOLDER needs its own --out.
# docs/results.md has the results.
set -e
task=$1 folder=$2 examples=docs/examples

warm_start() {
  python $examples/sft.py "$folder/demos.jsonl" --recipe $examples/$recipe --out "$folder/warm" "$@"
}

case $task in
  math)  # SmolLM2-135M-Instruct learns which operator a wording needs, and still miscalculates.
    recipe=easy.toml problems=math
    warm_flags="--steps 12 --lr 1e-4"
    train_flags="--steps 30"
    ;;
  code)  # The reward does not punish rambling after the program. --overlong-tokens would.
    recipe=easy.toml problems=code
    warm_flags="--steps 4 --lr 5e-5"
    train_flags=""
    ;;
  wordle)
    # The share of games won can stay at a third for 200 steps before it rises. With groups of
    # 16, one seed of two was still there at step 300. With twelve secrets, all of four tries were.
    recipe=small.toml problems=wordle-short
    warm_flags="--steps 60 --prompts-per-step 26 --lr 2e-3 --warmup-steps 20 --decay-steps 30"
    train_flags="--steps 300 --prompts-per-step 6 --group-size 32 --lr 3e-4 --warmup-steps 20
      --max-turns 2 --holdout 0 --eval-every 0"
    ;;
  *)
    echo "Usage: bash $0 math|code|wordle FOLDER FLAG..." >&2
    exit 1
    ;;
esac

if [ ! -d "$folder/warm" ]; then
  python $examples/easy.py $problems "$folder"
  if [ "$task" = wordle ]; then
    python $examples/small_model.py "$folder/demos.jsonl" "$folder/random"
    warm_start $warm_flags --model "$folder/random"
  else
    warm_start $warm_flags
  fi
fi

python nano_grpo.py --recipe $examples/$recipe --task "$task" --data "$folder/problems.jsonl" \
  --model "$folder/warm" --out "$folder/run" $train_flags "${@:3}"
