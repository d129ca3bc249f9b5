//! The macro that declares a service.

/// Declares a gRPC service: a trait whose methods answer `Unimplemented` unless overridden, its implementation
/// for [`Client`](crate::grpc::Client), and a function that turns an implementation into
/// [`Routes`](crate::grpc::Routes). A method is `unary`, or `stream` when it has many answers.
#[macro_export]
#[doc(hidden)]
macro_rules! service {
    (
        $(#[$doc:meta])*
        $name:ident, $routes:ident, $service:literal {
            $($kind:ident $method:ident $wire:literal ($request:ty) -> $answer:ty;)*
        }
    ) => {
        $(#[$doc])*
        #[$crate::grpc::private::async_trait]
        pub trait $name: Send + Sync {
            $(
                async fn $method(&self, _: $request) -> Result<$crate::service!(@answer $kind $answer), $crate::Status> {
                    Err($crate::Status::unimplemented(concat!($wire, " is not implemented")))
                }
            )*
        }

        #[$crate::grpc::private::async_trait]
        impl $name for $crate::grpc::Client {
            $(
                async fn $method(
                    &self,
                    request: $request,
                ) -> Result<$crate::service!(@answer $kind $answer), $crate::Status> {
                    self.$kind(concat!("/", $service, "/", $wire), request).await
                }
            )*
        }

        #[doc = concat!("Makes `service` answer as `", $service, "`.")]
        pub fn $routes(service: std::sync::Arc<dyn $name>) -> $crate::grpc::Routes {
            $crate::grpc::Routes::new($service, std::sync::Arc::new(move |method, body| {
                let service = service.clone();
                Box::pin(async move {
                    match method.as_str() {
                        $($wire => {
                            let answer = service.$method($crate::grpc::private::decode(body)?);
                            Ok($crate::service!(@encode $kind)(answer.await?))
                        })*
                        _ => Err($crate::Status::unimplemented(format!("unknown method {method}"))),
                    }
                })
            }))
        }
    };
    (@answer unary $answer:ty) => { $answer };
    (@answer stream $answer:ty) => { $crate::grpc::Stream<$answer> };
    (@encode unary) => { $crate::grpc::private::encode_one };
    (@encode stream) => { $crate::grpc::private::encode_stream };
}
