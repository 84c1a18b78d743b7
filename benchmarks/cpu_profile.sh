#!/usr/bin/env bash
# The profiles of memory_profiles/ that need no GPU. `measured bf16` and `measured fp32` want an idle machine.
set -euo pipefail
run_profile() { python -m ds_lowrank profile "${@:2}" --output "memory_profiles/$1.json"; }

time_profile() { run_profile "$1-$2x$3-$precision-cpu" --micro-batch "$2" --seq-len "$3" --precision "$precision" --timed-steps 3 "${@:4}"; }

measured() {
  local precision=${1:?Give bf16 or fp32}
  time_profile crnet-350m 4 256 --model crnet-350m --variants lowrank checkpoint full-rank-checkpoint transformers transformers-compiled
  time_profile crnet-350m 8 256 --model crnet-350m --variants lowrank transformers
  for batch_size in 4 8; do
    time_profile cola-350m $batch_size 256 --model cola-350m --variants lowrank transformers
  done
  time_profile crnet-no-preset 3 384 --model crnet-350m --variants lowrank transformers --set hidden_size=1152 \
    intermediate_size=3072 num_attention_heads=12 num_hidden_layers=18 rank=240 vocab_size=16000
  time_profile crnet-350m 1 2048 --model crnet-350m --variants lowrank transformers
}

traced() {
  local gpu=(--trace --card h100 --optimizer adamw) main_variants=(--variants lowrank checkpoint full-rank-checkpoint transformers)
  for model in crnet-{60m,130m,350m,1b,7b,13b} cola-1b; do
    run_profile "$model-64x256-traced" --model "$model" "${gpu[@]}" --micro-batch 64 --seq-len 256 "${main_variants[@]}"
  done
  local crnet_1b=(--model crnet-1b "${gpu[@]}")
  run_profile crnet-1b-64x256-offload-traced "${crnet_1b[@]}" --micro-batch 64 --seq-len 256 --variants lowrank --offload-codes
  run_profile crnet-1b-8x256-traced "${crnet_1b[@]}" --micro-batch 8 --seq-len 256 "${main_variants[@]}"
  run_profile crnet-1b-16x256-traced "${crnet_1b[@]}" --micro-batch 16 --seq-len 256 "${main_variants[@]}"
  run_profile crnet-1b-8-cards-traced "${crnet_1b[@]}" --micro-batch 1 --seq-len 4096 --world-size 8 "${main_variants[@]}"
  run_profile crnet-1b-1x65536-traced "${crnet_1b[@]}" --micro-batch 1 --seq-len 65536 "${main_variants[@]}"
  run_profile cola-olmo-1b-4x4096-traced "${gpu[@]}" --model cola-olmo-1b --micro-batch 4 --seq-len 4096 "${main_variants[@]}"
  run_profile crnet-1b-16x1024-traced "${crnet_1b[@]}" --micro-batch 16 --seq-len 1024
  run_profile cola-1b-16x1024-traced "${gpu[@]}" --model cola-1b --micro-batch 16 --seq-len 1024 "${main_variants[@]}"
  for beta in 0.9 0.5 0.1; do
    run_profile "crnet-1b-beta$beta-traced" "${crnet_1b[@]}" --micro-batch 16 --seq-len 1024 --variants lowrank --betas $beta $beta
  done
  local lean=(--deepspeed_config zero3-lean --optimizer muon --variants lowrank full-rank-checkpoint)
  for model in crnet-{1b,7b}; do
    run_profile "$model-16x256-lean-traced" --model "$model" --trace --card h100 --micro-batch 16 --seq-len 256 "${lean[@]}"
  done
}

"${1:?Give measured or traced}" "${@:2}"
