/* The kernel reads and maps a program in pieces of up to 2 MiB, so code that lies among what runs takes memory too.
   This sets apart what an idle node does not run. A name that is wrong or missing here costs only memory.
   `_ZN4zbus*` is a crate's functions, and `_ZN*_$LT$zbus*` its types' traits. */
SECTIONS {
  .text.seldom : {
    /* The built-in bridge, and D-Bus */
    *(.text._ZN*netlink_packet_* .text._ZN*netlink_proto*)
    *(.text._ZN7coracle4host6logind* .text._ZN7coracle4host8shutdown* .text._ZN15coracle_runtime7cgroups7systemd*)
    *(.text._ZN4zbus* .text._ZN*_$LT$zbus* .text._ZN*zvariant*)
    /* Workers, which end once their container runs */
    *(.text._ZN15coracle_runtime6worker* .text._ZN*libcontainer* .text._ZN*libcgroups* .text._ZN*pathrs*)
    /* Commands for people */
    *(.text._ZN7coracle3cli5local* .text._ZN7coracle3cli6images* .text._ZN7coracle3cli3run*)
    *(.text._ZN7coracle3cli6doctor* .text._ZN7coracle3cli5reset* .text._ZN*indicatif*)
    *(.text._ZN*clap_complete* .text._ZN*clap_mangen* .text._ZN12clap_builder6output*)
    *(.text._ZN7coracle3cli5check* .text._ZN12clap_builder5error*)
    *(.text._ZN14coracle_images8transfer10containerd* .text._ZN14coracle_images8transfer6export*)
    /* Streams and gRPC */
    *(.text._ZN15coracle_runtime7streams* .text._ZN11tungstenite* .text._ZN5tonic9transport*)
    *(.text._ZN13coracle_proto4grpc6client* .text._ZN13coracle_proto4grpc6server16serve_connection* .text._ZN2h26server*)
    *(.text._ZN*_$LT$coracle_proto..grpc* .text._ZN*_$LT$tonic..* .text._ZN5prost8encoding7message5merge*)
    *(.text._ZN13coracle_proto3cri8services*_routes*closure* .text._ZN13coracle_proto7plugins9authority6answer*)
    /* What only some pods use */
    *(.text._ZN7coracle6probes* .text._ZN7coracle7volumes4flex* .text._ZN7coracle7volumes10persistent*)
    *(.text._ZN7coracle11credentials8provider*ask* .text._ZN15coracle_runtime3cdi* .text._ZN10regex_lite*)
    *(.text._ZN7coracle7sources8manifest* .text._ZN7coracle8pressure5evict*)
    *(.text._ZN*OptionVisitor*visit_some* .text._ZN10serde_json5value2de*deserialize_struct*)
    /* Answers on the HTTPS port */
    *(.text._ZN7coracle6server6Server6answer* .text._ZN7coracle6server6access6Access5check*)
    *(.text._ZN6rustls6server* .text._ZN7coracle6server7streams* .text._ZN7coracle4logs6reader*)
    *(.text._ZN7coracle7metrics8cadvisor* .text._ZN7coracle7metrics7summary* .text._ZN7coracle7metrics8snapshot*)
    *(.text._ZN7coracle7metrics7Metrics5serve*)
    /* Rarer formats */
    *(.text.ZSTD* .text.HUF_* .text.FSE_* .text._ZN7zlib_rs7deflate* .text._ZN*_$LT$rustls..client..tls12*)
    *(.text._ZN*serde_ignored* .text._ZN*serde_path_to_error* .text._ZN*annotate_snippets*)
    *(.text._ZN*jsonpath_rust* .text._ZN*regex_automata* .text._ZN*regex_syntax* .text._ZN*aho_corasick*)
    /* Debugging, and sorting more than twenty items. `_ZN4…` has the `Debug` of `&T`, which log lines use. */
    *(.text._ZN[!4]*core..fmt..Debug$GT$3fmt* .text._R*5gimli4read* .text._R*9symbolize5gimli* .text._R*rustc_demangle*)
    *(.text._ZN4core5slice4sort6stable5drift* .text._ZN4core5slice4sort6stable9quicksort*)
  }
  /* A panic aborts, and a stripped binary has no names for a backtrace. */
  /DISCARD/ : { *(.eh_frame .gcc_except_table*) }
} INSERT BEFORE .rodata; /* which makes it a segment of its own */
