//! An HTTP CONNECT and SOCKS5 proxy that connects to one loopback port, whatever destination is requested.

use super::RUNTIME;
use std::{io, net::SocketAddr};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

/// Starts a proxy to `port`. A CONNECT request gets HTTP 407 unless its lowercased head contains `required_header`.
pub fn start_forward_proxy(port: u16, required_header: &'static str) -> SocketAddr {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    RUNTIME.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_connection(client, port, required_header));
        }
    });
    address
}

async fn relay_connection(mut client: TcpStream, port: u16, required_header: &str) -> io::Result<()> {
    if client.read_u8().await? == 5 {
        // SOCKS5: a greeting with one authentication method, then a request for an IPv4 address.
        client.read_exact(&mut [0; 2]).await?;
        client.write_all(&[5, 0]).await?;
        client.read_exact(&mut [0; 10]).await?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    } else {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(client.read_u8().await?);
        }
        if !String::from_utf8_lossy(&head).to_lowercase().contains(required_header) {
            return client.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n").await;
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let mut upstream = TcpStream::connect(("127.0.0.1", port)).await?;
    copy_bidirectional(&mut client, &mut upstream).await?;
    Ok(())
}
