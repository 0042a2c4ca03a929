#!/usr/bin/env bash
# Submit gpuvae-bids to Slurm: a CPU job array for the participant level, then one GPU job for the
# group level. Run it on a login node, with the options of `gpuvae run`:
#
#     pipelines/bids_array.sh BIDS_DIR OUTPUT_DIR --target age
#
# To use the container: GPUVAE_BIDS="apptainer run --nv gpuvae.sif" pipelines/bids_array.sh ...
# Submitting it again processes only the scans that are new, changed or unfinished.
set -euo pipefail

bids_directory=${1:?Give BIDS_DIR and OUTPUT_DIR}
output_directory=${2:?Give BIDS_DIR and OUTPUT_DIR}
shift 2
read -ra program <<<"${GPUVAE_BIDS:-gpuvae-bids}"
# Each task starts torch and reads every scan's header, so it takes several participants.
batch_size=${PARTICIPANTS_PER_TASK:-20}

labels=()
for directory in "$bids_directory"/sub-*/; do
  [[ -d $directory ]] || { echo "$bids_directory has no sub-* directory." >&2; exit 2; }
  labels+=("$(basename "$directory")")
done
mkdir -p "$output_directory/logs"

# Print the command of one level, quoted for the shell of its job.
format_command() {
  printf '%q ' "${program[@]}" "$bids_directory" "$output_directory" "$@"
}

# The labels are fixed in the job's script, so a participant who is added later shifts no task.
array_job=$(
  sbatch --parsable --job-name gpuvae-participant --array "0-$(((${#labels[@]} - 1) / batch_size))" \
    --cpus-per-task 4 --mem 16G --time 01:00:00 --requeue \
    --output "$output_directory/logs/participant-%A_%a.log" <<SCRIPT
#!/usr/bin/env bash
labels=($(printf '%q ' "${labels[@]}"))
exec $(format_command participant "$@") \\
  --participant-label "\${labels[@]:SLURM_ARRAY_TASK_ID * $batch_size:$batch_size}"
SCRIPT
)

# With afterany, the group level processes the scans of a task that failed, or reports their errors.
sbatch --job-name gpuvae-group --dependency "afterany:${array_job%%;*}" \
  --gpus 1 --cpus-per-task 16 --mem 64G --time 04:00:00 --requeue \
  --output "$output_directory/logs/group-%j.log" <<SCRIPT
#!/usr/bin/env bash
exec $(format_command group "$@")
SCRIPT
