import java.io.*;
import java.util.*;
import java.util.regex.Pattern;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/** Each public method is a scenario for mqadmin, which is judged by what it prints. */
class Administering extends Steps {
    public static void topics(Target to) throws Exception {
        expect(to, "updateTopic -c DefaultCluster -t parcels -r 2 -w 2", "create topic to \\S+ success");
        Target.awaitRoute(to.producer, "parcels");
        expect(to, "topicList", "(?m)^parcels$");
        to.send("parcels", 1, "one");
        expect(to, "updateTopic -b " + to.broker + " -t parcels -r 3 -w 3", "success");
        await("three queues", () -> to.admin.examineTopicRouteInfo("parcels").getQueueDatas().get(0).getReadQueueNums() == 3);
        expect(to, "topicRoute -t parcels", "\"writeQueueNums\":3");
        to.awaitQueued("parcels");
        expect(to, "topicStatus -t parcels", " 0 +0 +0 +\\n\\S+ +1 +0 +1 +20\\d\\d-.*\\n\\S+ +2 +0 +0 ");
        expect(to, "clusterList", "DefaultCluster +\\S+ +0 +" + to.broker + " +V5_3.* true");
        expect(to, "deleteTopic -c DefaultCluster -t parcels", "from NameServer success");
        await("it to be gone", () -> {
            if (!to.admin.fetchAllTopicList().getTopicList().contains("parcels")) return true;
            // A registration that the broker had begun before brings the name back, for good.
            to.admin.deleteTopicInNameServer(Set.of(to.address), "parcels");
            return false;
        });
    }

    public static void progressAndResetByTime(Target to) throws Exception {
        String topic = to.topic("mail", 1);
        to.topic("%RETRY%postmen", 1);
        to.send(topic, 0, "old");
        long between = pause();
        for (String body : List.of("new", "newer")) to.send(topic, 0, body);
        DefaultMQPushConsumer consumer = to.pushConsumer("postmen", topic, "*");
        List<MessageExt> received = Target.collect(consumer);
        await("all", () -> received.size() == 3);
        expect(to, "consumerConnection -g postmen", consumer.getInstanceName() + " (?s).*mail +\\*.*CLUSTERING");
        // A broker lists only the topics on which the group has committed, which the client does every few seconds.
        await("a commit", () -> to.admin.examineConsumeStats("postmen").getOffsetTable().keySet().stream()
            .anyMatch(queue -> queue.getTopic().equals(topic)));
        expect(to, "consumerProgress -g postmen -s true", "(?m)^mail +\\S+ +0 +3 +\\d +\\d+\\.\\d+\\.");
        consumer.shutdown();
        await("its offset", () -> to.admin.examineConsumeStats("postmen", topic).computeTotalDiff() == 0);
        expect(to, "resetOffsetByTime -g postmen -t mail -s " + between, "#offset\\s+\\S+ +0 +1 ");
        expect(to, "consumerProgress -g postmen", "(?m)^mail +\\S+ +0 +3 +1 +2 (?s).*Diff Total: 2");
    }

    public static void groupsAndTheirClients(Target to) throws Exception {
        expect(to, "updateTopic -c DefaultCluster -t desk -r 1 -w 1 -o true", "orderConf");
        await("its route", () -> to.admin.examineTopicRouteInfo("desk") != null);
        to.topic("%RETRY%porters", 1);
        expect(to, "updateSubGroup -c DefaultCluster -g porters", "success");
        expect(to, "sendMessage -t desk -p ring", "SEND_OK");
        to.awaitQueued("desk");
        expect(to, "printMsg -t desk", "BODY: ring");
        DefaultMQPushConsumer consumer = to.pushConsumer("porters", "desk", "*");
        List<MessageExt> received = Target.collect(consumer);
        await("the ring", () -> !received.isEmpty());
        expect(to, "consumerStatus -g porters -i " + consumer.buildMQClientId(), "(?s)#Consumer Offset#.*desk");
        await("a heartbeat", () -> to.admin.examineProducerConnectionInfo("CLIENT_INNER_PRODUCER", "desk").getConnectionSet()
            .stream().anyMatch(connection -> connection.getClientId().equals(consumer.buildMQClientId())));
        expect(to, "producerConnection -g CLIENT_INNER_PRODUCER -t desk", consumer.getInstanceName() + " ");
        consumer.shutdown();
        expect(to, "deleteSubGroup -c DefaultCluster -g porters -r true", "delete subscription group \\[porters\\]");
    }

    public static void findingMessages(Target to) throws Exception {
        String topic = to.topic("lost", 2);
        MessageQueueSelector byNumber = (queues, message, number) -> queues.get((int) number);
        to.producer.send(new Message(topic, "hat", "other", "a hat".getBytes()), byNumber, 0);
        SendResult sent = to.producer.send(new Message(topic, "bag", "owner-1 train-2", "a bag".getBytes()), byNumber, 1);
        await("the index", () -> to.admin.queryMessage(topic, "train-2", 9, 0, Long.MAX_VALUE) != null);
        String found = "Tags: +\\[bag\\]\\s+Keys: +\\[owner-1 train-2\\]";
        expect(to, "queryMsgById -t lost -i " + sent.getOffsetMsgId(), found);
        expect(to, "queryMsgByUniqueKey -t lost -i " + sent.getMsgId(), found);
        expect(to, "queryMsgByKey -t lost -k train-2", "#Offset\\s+" + sent.getMsgId() + " +\\d +0\\s*$");
        expect(to, "queryMsgByOffset -t lost -o 0 -b " + sent.getMessageQueue().getBrokerName()
            + " -i " + sent.getMessageQueue().getQueueId(), found);
    }

    public static void traces(Target to) throws Exception {
        String topic = to.topic("followed", 1);
        DefaultMQProducer producer = to.start(new DefaultMQProducer("leaders", Target.ROOT, true, null));
        DefaultMQPushConsumer consumer = to.prepare(
            new DefaultMQPushConsumer("followers", Target.ROOT, new AllocateMessageQueueAveragely(), true, null), topic, "*");
        Target.collect(consumer);
        String id = producer.send(message(topic, "step")).getMsgId();
        await("both ends' traces", () -> {
            String all = bodies(to.admin.queryMessage("RMQ_SYS_TRACE_TOPIC", id, 9, 0, Long.MAX_VALUE).getMessageList()).toString();
            return all.contains("Pub\1") && all.contains("SubAfter\1");
        });
        expect(to, "queryMsgTraceById -i " + id, "(?s)Pub +leaders .*success.*Sub +followers .*success");
        producer.shutdown();
        consumer.shutdown();
    }

    private static class Mqadmin extends MQAdminStartup {
        /** Some commands would keep their client, and so their server, from the last run. */
        static void runAfresh(String[] words) {
            SUB_COMMANDS.clear();
            main0(words, Target.ROOT);
        }
    }

    private static void expect(Target to, String command, String pattern) {
        String text = run(to, command);
        // It gives a request 3 or 5 s, which no option changes, and a cold broker creates topics one at a time.
        if (text.contains("RemotingTimeoutException") || text.contains("RemotingTooMuchRequestException")) text = run(to, command);
        check(Pattern.compile(pattern).matcher(text).find() && !text.contains("\tat "), command + " printed:\n" + text);
    }

    /** One at a time, as mqadmin takes its server from a system property and prints to the process's streams. */
    private static synchronized String run(Target to, String command) {
        ByteArrayOutputStream printed = new ByteArrayOutputStream();
        Thread own = Thread.currentThread();
        PrintStream out = System.out, err = System.err, capture = new PrintStream(new OutputStream() {
            public void write(int one) {
                if (Thread.currentThread() == own) printed.write(one);
                else err.write(one);  // Another scenario's client.
            }
        }, true);
        System.setOut(capture);
        System.setErr(capture);
        try {
            Mqadmin.runAfresh((command + " -n " + to.address).split(" "));
        } finally {
            System.setOut(out);
            System.setErr(err);
        }
        return printed.toString();
    }
}
