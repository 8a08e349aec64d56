#!/bin/sh
# A mock gcloud with the output, errors and exit statuses of version 588. It keeps its state in $MOCK_CLOUD:
# resources/ has a file for each TPU, tasks/ one for each Cloud Tasks task, and gs/ holds the buckets.
# Each TPU's create command pops its $SCENARIO from the file `scenarios`. $SETUP selects a faulty project.
caller_directory=$PWD
cd "$MOCK_CLOUD" || exit
echo "$*" >>calls
fail() { echo "ERROR: (gcloud) $1" >&2; exit "${2:-1}"; }
is_first_time() { [ ! -e "$name.$1" ] && : >"$name.$1"; }
print_state() { echo "{\"state\": {\"state\": \"$1\"$2}}"; }
print_failure() { print_state FAILED ", \"failedData\": {\"error\": {\"code\": $1, \"message\": \"$2\"}}"; }
# Succeeds 40 times in a row, which is more than the launcher's limit on failed commands.
is_provisioning() {
  count=0
  [ -e "$name.count" ] && read -r count <"$name.count"
  echo $((count + 1)) >"$name.count"
  [ "$count" -lt 40 ]
}
[ -e current ] && read -r name SCENARIO <current
export SCENARIO
for argument; do
  case $argument in
    --command=*) script=${argument#*=} ;;
    --worker=*) worker=$name-${argument#*=} ;;
    jaxls-tpu-deletion) ;;
    jaxls-*) target=${argument%:}; worker=$target ;;
    gs://*) url=$argument; path=gs/${argument#gs://} ;;
  esac
done
case "$*" in
  "version --format=json")
    if [ "$SETUP" = old_gcloud ]; then version=482.0.0; else version=588.0.0; fi
    echo "{\"Google Cloud SDK\": \"$version\"}" ;;
  "storage ls --long "*)
    [ "$url" = "${url%/\*\*}" ] || path=${path%\*\*}
    [ -e "$path" ] || fail "One or more URLs matched no objects."
    find "$path" -type f -printf '%10s  2027-01-01T00:00:00Z  %p\n' | sed 's|  gs/|  gs://|'
    echo "TOTAL: 0 objects, 0 bytes (0B)" ;;
  "storage ls "*) [ -e "$path" ] || fail "One or more URLs matched no objects." ;;
  "storage cat "*) cat "$path" ;;
  "storage cp "*) cd "$caller_directory" && cp "$MOCK_CLOUD/$path" "$4" ;;
  "storage rsync "*) [ "$SETUP" = skip_copy ] || { cd "$caller_directory" && cp -RT "$MOCK_CLOUD/$path" "$5"; } ;;
  "compute project-info describe "*)
    [ "$SETUP" != api_disabled ] || fail "Compute Engine API has not been used in project before or it is disabled."
    echo 1-compute@developer.gserviceaccount.com ;;
  *"-types describe "*) [ "$SETUP" != wrong_zone ] || fail "The resource 'projects/project/zones/z' was not found" ;;
  "tasks queues describe "*)
    [ "$SETUP" != tasks_disabled ] || fail "PERMISSION_DENIED: Cloud Tasks API has not been used in project."
    [ -e queue ] || fail "NOT_FOUND: Requested entity was not found." ;;
  "tasks queues create "*) : >queue ;;
  "tasks create-http-task "*)
    [ "$SETUP" = task_error ] && [ -e probed ] && fail "UNAVAILABLE: The service is currently unavailable."
    echo "$*" >"tasks/$target" ;;
  "tasks describe "*)
    [ -e probed ] || { : >probed; echo '{"dispatchCount": 0}'; exit; }
    if [ "$SETUP" = no_delete_permission ]; then code=7; else code=5; fi
    echo "{\"lastAttempt\": {\"responseTime\": \"2027-01-01T00:00:00Z\", \"responseStatus\": {\"code\": $code}}}" ;;
  "tasks run "*) [ -e "tasks/$target" ] || fail "NOT_FOUND: Requested entity was not found." ;;
  "tasks delete "*) rm "tasks/$target" || fail "NOT_FOUND: Requested entity was not found." ;;
  "compute instances create "* | "compute tpus queued-resources create "*)
    read -r SCENARIO remaining <scenarios
    echo "$remaining" >scenarios
    echo "$target $SCENARIO" >current
    [ "$SCENARIO" = stockout ] && fail ZONE_RESOURCE_POOL_EXHAUSTED
    [ "$SCENARIO" = no_quota ] && fail "Quota exceeded"
    case $SCENARIO in
      SIG*) kill -s "${SCENARIO#SIG}" $PPID ;;
      provisioning*) kill -s TERM $PPID ;;
    esac
    : >"resources/$target"
    [ "$SCENARIO" != error_after_create ] || fail "connection reset" ;;
  *" --command="* | *" scp "*)
    [ -e "$name.preempted" ] || [ "$SCENARIO" = ssh_timeout ] && fail "connection timed out" 255
    export HOME="$MOCK_CLOUD/$worker"
    if [ -z "$script" ]; then
      [ "$SCENARIO" = preempt_in_upload ] && : >"$name.preempted" && fail "connection closed" 255
      mkdir -p "$HOME"
      for argument; do case $argument in /*) cp "$argument" "$HOME" ;; esac; done
    elif [ "$SCENARIO" = network_error ] && is_first_time dropped; then
      (cd "$HOME" && sh -c "$script")
      fail "broken pipe" 255
    elif [ "$SCENARIO" = repeated_sigint ]; then
      kill -s INT $PPID
      echo status=
    else
      cd "$HOME" && sh -c "$script"
    fi ;;
  "compute instances delete "* | "compute tpus queued-resources delete "*)
    case $SCENARIO in
      delete_error) fail "internal error" ;;
      repeated_sigint) kill -s INT $PPID ;;
      provisioning*)
        [ "$SCENARIO" = provisioning_abandoned ] && [ -e "$name.count" ] && kill -s TERM $PPID
        is_provisioning && fail "DeleteQueuedResource is not supported when state is PROVISIONING" ;;
    esac
    [ -e "resources/$target" ] || fail "The resource 'projects/project/$target' was not found"
    rm "resources/$target" ;;
  "compute tpus queued-resources describe "*)
    [ -e "resources/$target" ] || fail "NOT_FOUND: Resource 'projects/project/queuedResources/$target' was not found"
    if is_first_time queued; then print_state WAITING_FOR_RESOURCES
    elif [ "$SCENARIO" = failed_capacity ]; then print_failure 8 "There is no more capacity in the zone"
    elif [ "$SCENARIO" = failed_quota ]; then print_failure 8 "You have reached IN_USE_ADDRESSES limit"
    elif [ "$SCENARIO" = failed_internal ]; then print_failure 13 "an internal error has occurred"
    elif is_first_time provisioned; then print_state PROVISIONING
    elif [ -e "$name.preempted" ]; then print_state SUSPENDED
    else print_state ACTIVE; fi ;;
  "compute instances describe "*)
    [ "$SCENARIO" = network_error ] && [ -e "$name.dropped" ] && fail "the network is down"
    [ "$SCENARIO" = api_error ] && is_first_time failed && fail "The resource 'projects/project' was not found"
    [ -e "resources/$target" ] && [ ! -e "$name.preempted" ] || fail "The resource 'instances/$target' was not found"
    if is_first_time staged; then echo '{"status": "STAGING"}'; else echo '{"status": "RUNNING"}'; fi ;;
  # If a request fails, `list` prints a warning and no instances, and exits with status 0.
  "compute instances list "*) echo "WARNING: Some requests did not succeed." >&2 ;;
  *) fail "Invalid choice" 2 ;;
esac
