"""Every change that the plugin makes to a process, with its kind, its reason and its test.

A cell's verdict must be plain torch's own, and each change is a way to lose that. So a new one
needs a row here, and a loader in `tests/aimed.py` that it would get wrong if it reached too far.

- A condition sets what a setting asked for. The referee has these, and no others.
- A tap watches, and runs none of the user's code that could have an effect.
- A repair undoes what pytest, or a fork from it or from the warm template, did.
- An experiment may change anything, in an extra run or after the fault, to explain the verdict.
"""

from __future__ import annotations

from typing import Literal, NamedTuple


class Change(NamedTuple):
    kind: Literal["condition", "tap", "repair", "experiment"]
    #: The code that makes it, as `module:name` within this package.
    made_by: str
    reason: str
    #: A test function, or a loader of `tests/aimed.py`.
    test: str
    #: What it may still hide or cause, and how a result tells of that.
    blind_spot: str | None = None


CHANGES = (
    Change(
        "condition",
        "system.shm.tmpfs:mount_private",
        "`shm` is the size of /dev/shm. The host's entries and its later mounts stay reachable.",
        "test_the_hosts_later_mounts_arrive",
    ),
    Change(
        "condition",
        "child.taps.sharing:Sharing",
        "Where mounting is forbidden, the emulated backend limits torch's segments. On a real "
        "mount it only meters them.",
        "test_the_limit_falls_at_the_peak",
        "An emulated overflow has the basis `predicted`.",
    ),
    Change(
        "condition",
        "child.trainer.conditions:set_default_start",
        "A cell is a machine whose default start method is the cell's. Only a given `start` "
        "overrules the code's own choice.",
        "chooses_fork_for_its_lambda",
    ),
    Change(
        "condition",
        "child.trainer.conditions:vary",
        "A cell has its workers, prefetch and persistence.",
        "workers_started_by_the_constructor",
    ),
    Change(
        "condition",
        "child.trainer.script_child:begin",
        "A new interpreter that a script starts gets the cell's start method, the test's import "
        "path, and a seed and a hash seed of its own, so that its runs repeat.",
        "test_world_size_runs_a_module_through_torchrun",
    ),
    Change(
        "condition",
        "child.trainer.script_follower:Follower._stay",
        "A script's process that was cut short does not exit, or its launcher would go on.",
        "test_no_process_saves_a_model_that_was_cut_short",
        "What the launcher does next is not run, and a caveat says that the run was cut short.",
    ),
    Change(
        "tap",
        "child.trainer.script_follower:Follower",
        "Two variables lead a script's processes to a start-up hook. Each then tells of its "
        "process group, of its own end and of its children's.",
        "test_helpers_that_a_script_ends_or_forgives_are_no_finding",
        "A process that loses the variables is not seen. A caveat counts the ranks that were.",
    ),
    Change(
        "tap",
        "child.trainer.watched:WatchedTrainer",
        "Under `watch`, a command's trainers and workers get the taps, and no condition.",
        "test_a_late_error_is_named_and_a_caught_one_is_not",
        "The taps take over faulthandler, so `watch` prints the stack of a crash itself.",
    ),
    Change(
        "tap",
        "child.trainer.script_training:hear_steps",
        "In a script's rank, torch's hook for optimizers tells which loaders train the model.",
        "test_what_healthy_code_does_too_is_a_caveat",
    ),
    Change(
        "condition",
        "objects.generators:seed_globals",
        "`seed` makes a run repeat.",
        "test_the_seed_makes_a_run_repeat",
    ),
    Change(
        "condition",
        "system.descriptors:set_limit",
        "`open_files` is for the user's code, so the plugin's and pytest's descriptors come on "
        "top.",
        "one_file_within_the_limit",
        "Of the files that the test opened, only the source's file objects are counted.",
    ),
    Change(
        "condition",
        "child.trainer.pacing:Pacer.wait_for_prefetch",
        "The verdict is that of a slow step, in a loop that holds `held` batches.",
        "workers_that_wait_for_the_loop",
        "Workers that stand still are not waited for, and a caveat says that the peak was added"
        " up.",
    ),
    Change(
        "condition",
        "child.taps.simulated_gpu:simulate",
        "`cuda` lets code that needs a GPU run without one.",
        "test_simulation_is_always_said",
        "A caveat says that CUDA was simulated.",
    ),
    Change(
        "condition",
        "child.trainer.group:join",
        "`world_size` gives each trainer torchrun's variables and a gloo group. Fresh ranks differ "
        "in their hash seed, as under torchrun.",
        "test_each_rank_is_set_up_as_by_torchrun",
    ),
    Change(
        "condition",
        "child.trainer.group:keep_step",
        "Ranks take their steps together, as a gradient's all-reduce makes them, so their peaks "
        "fall together.",
        "test_the_ranks_share_one_shm",
    ),
    Change(
        "condition",
        "child.trainer.group:stay",
        "A rank that is done stays, since training goes on. Its exit would fail a collective that "
        "should hang.",
        "test_a_skipped_collective_is_a_hang_with_every_stack",
    ),
    Change(
        "condition",
        "child.trainer.budget:Budget",
        "`batches` ends each epoch of a script's loaders, and then the script.",
        "test_validation_is_reached",
        "Caveats name a loader that was not reached, and an error that followed a cut.",
    ),
    Change(
        "condition",
        "child.trainer.script:Runner.shortened",
        "`len(loader)` tells of that cut, since Lightning validates after so many batches.",
        "test_a_loop_that_trusts_the_length_reaches_its_validation",
        "A script that then raises is run again with the true lengths.",
    ),
    Change(
        "condition",
        "child.trainer.write_guard:WriteGuard",
        "A script whose epoch was cut short must not save its half-trained model.",
        "test_nothing_is_saved_after_a_cut",
    ),
    Change(
        "tap",
        "system.streams:redirect_output",
        "What a run prints belongs in its test's output, also when its processes are killed. "
        "The streams are unbuffered, and on Windows in UTF-8.",
        "test_a_mixed_suite",
    ),
    Change(
        "tap",
        "child.taps.fetching:install",
        "The index is noted before each read, so that a crash leaves it behind.",
        "dataset_with_a_loader_of_its_own",
    ),
    Change(
        "tap",
        "child.taps.trail:Trail",
        "An audit hook hears which files a read opens, so that a finding can name them.",
        "test_a_finding_names_the_record_and_the_file",
        "A file that native code opens is named only after an error whose frames hold its path.",
    ),
    Change(
        "tap",
        "objects.fingerprints:fingerprints_of",
        "Fingerprints show silent faults. They read a sample's state, and call none of its "
        "methods.",
        "samples_that_can_be_read_once",
        "A caveat names a field that cannot be compared.",
    ),
    Change(
        "tap",
        "child.taps.overwrites:OverwriteTap",
        "The addresses of the first batches' samples are compared. If some are shared, an extra "
        "run reads them one at a time.",
        "test_what_is_shared_and_sound_stays_silent",
    ),
    Change(
        "tap",
        "objects.handlers:may_hide_errors",
        "The source of the dataset's code is searched for `except` blocks, so that only a loader "
        "that has one pays for a traced run.",
        "test_the_cells_own_run_is_not_traced",
    ),
    Change(
        "tap",
        "child.trainer.cell_loader:CellLoader",
        "The loader is described, and its `worker_init_fn` reports errors whole. Only torch's "
        "own samplers are asked for their length.",
        "sampler_that_its_length_uses_up",
    ),
    Change(
        "tap",
        "child.trainer.worker_context:WorkerContext",
        "The loader's context counts workers and messages, and starts each worker by the method"
        " that torch would use.",
        "names_spawn_despite_its_lambda",
    ),
    Change(
        "tap",
        "protocol.signals:answer",
        "Windows has no such signals, so there a hidden thread waits for each request.",
        "test_a_hang_has_its_stack",
        "A hang in native code that holds the GIL has its index, and no stack.",
    ),
    Change(
        "tap",
        "child.taps.reporter:Reporter",
        "A crash, an `os._exit` or a hang leaves its stack. Real-time signals ask for it, so "
        "that the user's handlers stay.",
        "own_user_signal_handler",
    ),
    Change(
        "tap",
        "child.worker.worker:boot",
        "A spawned worker's collector skips what was imported before any of the user's code, "
        "which shortens its exit.",
        "test_a_spawned_worker_runs_its_finalizers",
    ),
    Change(
        "tap",
        "child.worker.worker:_seed_without_stack",
        "torch formats the stack when it seeds a worker, which is slow under pytest's frames.",
        "test_workers_are_seeded_as_in_a_plain_loader",
    ),
    Change(
        "tap",
        "child.worker.lingering:watch",
        "A worker that is slow to leave tells what it waits for, from a thread that `threading` "
        "does not list.",
        "test_an_exit_hook_sees_no_thread_of_the_plugins",
        "Native code that keeps the interpreter's lock is not seen.",
    ),
    Change(
        "tap",
        "child.trainer.worker_processes:WorkerProcess.join",
        "torch's wait for a worker's exit is timed, and does not count toward `stall`.",
        "test_a_thread_is_named_and_the_fix_works",
    ),
    Change(
        "tap",
        "child.trainer.leftovers:report",
        "With several epochs, the processes and threads that are alive are listed after each.",
        "test_what_does_not_pile_up_is_no_leak",
    ),
    Change(
        "tap",
        "child.taps.cuda:Watcher",
        "The first use of CUDA in a worker is noted with its stack.",
        "test_a_simulated_move_is_caught",
    ),
    Change(
        "tap",
        "compat.loader_hooks:hooked",
        "Loaders of every class are noticed where a script, a test or a constructor iterates them.",
        "test_every_subclass_is_seen",
    ),
    Change(
        "tap",
        "compat.start_methods:watch_for_a_choice",
        "A start method that the test chose must be told from the default that it merely used.",
        "test_a_start_method_that_the_test_chose_stands",
    ),
    Change(
        "tap",
        "compat.resource_tracker:stand_in",
        "Named memory must be removed even when every process is killed. A worker that would "
        "start a tracker of its own still does.",
        "block_made_by_a_worker",
        "A block from before the run is never removed, and a caveat says where training would.",
    ),
    Change(
        "repair",
        "child.trainer.repairs:shed_test_process",
        "The test process's objects are frozen, since collecting its garbage would run "
        "finalizers twice. The trainer's own garbage is collected.",
        "files_closed_by_the_collector",
        "Under a memory limit, a caveat says when a worker's full collection skipped those "
        "objects.",
    ),
    Change(
        "repair",
        "compat.exit_handlers:forget_handlers",
        "The test process's exit handlers would remove what it still uses.",
        "test_only_the_sources_exit_handlers_run",
    ),
    Change(
        "repair",
        "child.trainer.repairs:_drop_pytest_signal_handlers",
        "pytest-timeout's alarm handler would fail the trainer. Other handlers stay.",
        "own_alarm_handler",
    ),
    Change(
        "repair",
        "child.trainer.repairs:_drop_pytest_log_handlers",
        "pytest's log handlers keep every record, which would look like a leak.",
        "test_log_records_are_not_kept",
    ),
    Change(
        "repair",
        "child.trainer.repairs:_drop_pytest_warning_filters",
        "pytest's `-W error` is not in training. Filters that the test or the source added stay.",
        "warnings_made_errors",
    ),
    Change(
        "repair",
        "objects.import_effects:behind",
        "pytest discards the warning filters that the user's modules set on import. A start "
        "method that they chose stands too.",
        "test_what_a_module_does_on_import_stands",
    ),
    Change(
        "repair",
        "compat.process_state:forget_parents_processes",
        "The test process's children, finalizers and fork server are not the trainer's.",
        "dataset_that_knows_the_main_process",
    ),
    Change(
        "repair",
        "child.trainer.repairs:name_locks",
        "A lock that the test made under its own default would be made for the cell's in training.",
        "counter_of_the_default_context",
        "A caveat says that a lock was made again.",
    ),
    Change(
        "repair",
        "child.trainer.repairs:_adopt_helpers",
        "Only a process's parent may ask whether it is alive, and in training that is the trainer.",
        "sampler_that_asks_after_its_helpers",
    ),
    Change(
        "repair",
        "child.trainer.repairs:_own_shared_tensors",
        "Tensors that the test shared must count toward the limit, and keep the test's values.",
        "test_the_users_objects_are_untouched",
        "They stay shared with a helper process, and a caveat says that they are not counted.",
    ),
    Change(
        "repair",
        "child.trainer.kept_iterators:restart",
        "Workers that the test started are not the cell's, so they are started again.",
        "test_a_wrapper_that_started_in_the_test",
        "A caveat says so for persistent workers, which would have kept older state.",
    ),
    Change(
        "repair",
        "system.descriptors:part_offsets",
        "A read in the trainer must not move the position of the test's open file.",
        "test_the_tests_file_keeps_its_position",
    ),
    Change(
        "repair",
        "system.openmp:release_pools",
        "A fork of a process with an OpenMP pool hangs. Objects that the test built get the "
        "pool back, and torch 2.1, which cannot release it, gets one thread.",
        "threaded_workers_after_openmp",
        "A caveat names a worker with several threads whose trainer may lack the pool.",
    ),
    Change(
        "repair",
        "system.interpreter:make_importable",
        "pytest imports test modules in ways that a spawned worker cannot repeat.",
        "test_datasets_in_test_files_and_conftests_reach_spawned_workers",
    ),
    Change(
        "repair",
        "child.trainer.repairs:rename_modules",
        "pytest's conftests share one name, by which only one of them can be pickled.",
        "test_datasets_in_test_files_and_conftests_reach_spawned_workers",
    ),
    Change(
        "repair",
        "child.worker.warm_exit:WorkerExit",
        "A warm worker runs the exit handlers and finalizers of a real one, and exits in full "
        "if it loaded native code.",
        "native_exit_handler_that_aborts",
        "The exit hooks of torch and of `preload` libraries are left out.",
    ),
    Change(
        "experiment",
        "runner.attempt:_compare_with_fresh",
        "A hang in a forked trainer is the fork's doing only if it leaves with the fork and "
        "comes back with it.",
        "test_a_second_run_does_not_erase_the_first",
        "A caveat says that the runs disagreed.",
    ),
    Change(
        "experiment",
        "runner.attempt:_with_room",
        "After an overflow, a run with room shows all that the loader needs.",
        "test_the_first_advice_is_enough",
    ),
    Change(
        "experiment",
        "runner.extra_runs:ExtraRuns",
        "Runs with no workers, replayed indices and moved generators explain a fault or show a "
        "silent one.",
        "test_extra_runs_are_bounded_and_can_be_turned_off",
    ),
    Change(
        "experiment",
        "runner.extra_runs:ExtraRuns.run_group",
        "A group of one says what the ranks should read together. Ranks that are seeded apart, or "
        "are new interpreters, show what only our seed or our fork made alike.",
        "test_a_healthy_split_passes",
    ),
    Change(
        "experiment",
        "child.trainer.rereading:Rereading",
        "A run that reads its samples again winds the dataset's own generators back.",
        "test_each_way_to_spoil_a_record_is_named",
    ),
    Change(
        "experiment",
        "child.trainer.counting:report",
        "Asking for a length runs the user's code, so only a run that reads no sample does it.",
        "test_the_cells_own_run_never_asks_for_the_length",
    ),
    Change(
        "experiment",
        "child.taps.hidden_errors:HiddenErrors",
        "An extra run, or a process that is stuck, is traced for the errors that it hides. A "
        "real-time signal asks the stuck one.",
        "test_a_retry_loop_names_its_error_and_the_fix_works",
    ),
    Change(
        "experiment",
        "child.taps.starts:install",
        "After epochs that left more and more alive, a longer run notes who starts each.",
        "test_a_leak_is_named_with_its_line",
    ),
    Change(
        "experiment",
        "child.trainer.resuming:ResumingLoop",
        "Under `resume`, extra runs save and load the loader's state. The one that loads it has "
        "another seed, since `seed` would hide a shuffle that is not saved.",
        "test_a_broken_loader_is_found",
        "A loader that needs the first seed only while it is built gets a caveat.",
    ),
    Change(
        "experiment",
        "child.taps.odd_sample:find_odd",
        "After a batch has failed, its samples are read or collated again to find the one at "
        "fault.",
        "test_collate_error_names_the_odd_sample",
    ),
    Change(
        "experiment",
        "child.trainer.profile.profiler:Profiler",
        "`profile` varies the workers of one loader, and at last does a worker's work in the "
        "trainer, which py-spy may read.",
        "test_a_planted_bottleneck_is_named",
        "The settings that it advises are checked in a run of their own.",
    ),
    Change(
        "experiment",
        "objects.pickles:find_culprits",
        "After pickling has failed, each object is pickled alone.",
        "test_every_unpicklable_object_is_named",
    ),
)
